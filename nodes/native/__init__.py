"""ComfyUI's own model classes, run in the workers. docs/maintainers/engines.md describes it."""
