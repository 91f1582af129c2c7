"""What the pack adds to ComfyUI's server."""
