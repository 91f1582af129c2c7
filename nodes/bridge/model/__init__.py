"""The MODEL that ComfyUI holds, the way that each of its calls takes, and the fallback to stock."""
