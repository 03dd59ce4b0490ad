"""The labelling page: its table of labels, what it asks for next, and its local server."""
