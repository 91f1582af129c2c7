"""The loaders' files: which are offered, when they have changed, and how their weights are read."""
