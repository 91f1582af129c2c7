"""Attention on one device: the kernels, the choice between them, and catching a model's calls."""
