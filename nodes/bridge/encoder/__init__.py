"""Putting text encoders where they displace the least."""
