"""One file per source of networks. Each has a `Backbone`, and a line in the registry."""
