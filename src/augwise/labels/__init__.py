"""Tables of labels: their cells, the images that they name, and what their columns mean."""
