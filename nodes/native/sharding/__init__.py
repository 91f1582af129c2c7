"""A tensor of which each worker holds only some tokens or batch rows. Nothing here imports ComfyUI."""
