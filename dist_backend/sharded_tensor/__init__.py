"""A tensor of which each worker holds only some rows, tokens or features. Nothing here knows any one model."""
