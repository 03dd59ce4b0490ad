"""The page on which masks are painted."""
