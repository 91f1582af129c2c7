"""ComfyUI's side of the family engine: when it is exact, and a call as its plain data."""
