"""Batched extraction on any device, and its cache. Everything after it works on arrays."""
