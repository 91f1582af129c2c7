"""Saved workflows: converting them, and which of ComfyUI's own templates Parallel DiT can run."""
