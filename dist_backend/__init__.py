"""Runs diffusion transformers on a pool of worker processes. Nothing here imports ComfyUI."""
