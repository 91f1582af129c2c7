"""Keeping Python objects alike in ComfyUI's process and in a worker. See docs/maintainers/foreign-code.md."""
