"""ComfyUI's own workflow templates, and which of them Parallel DiT can run."""
