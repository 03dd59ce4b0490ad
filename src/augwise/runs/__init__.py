"""A run: how it is set up, launched and finalized, and what its folder records."""
