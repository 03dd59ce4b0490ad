"""Atomic, versioned files, and the run folder."""
