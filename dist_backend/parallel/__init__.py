"""How workers share a forward. Nothing here knows any one model."""
