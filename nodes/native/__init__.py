"""ComfyUI's own model classes, run in the workers. docs/engines.md describes it."""
