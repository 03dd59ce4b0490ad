"""Faults from good images alone: the patches that are unlike any patch of a good image."""
