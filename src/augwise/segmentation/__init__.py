"""From a few masks to a mask, areas and counts for every image."""
