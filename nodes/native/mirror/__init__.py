"""Keeping a graph of Python objects alike in ComfyUI's process and in a worker. See docs/engines.md."""
