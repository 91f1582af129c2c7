"""The nodes, and their bridge to the workers. They import ComfyUI, which `workflows` and the backend never do."""
