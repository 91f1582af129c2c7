"""`python PATH_OF_THE_PACK doctor` is `parallel-dit doctor`, for where the pack was copied in and not installed."""

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent
    load_package = runpy.run_path(str(root / "dist_backend" / "worker" / "boot.py"))["load_package"]
    # Python has put this folder on the path, where its `nodes` would shadow ComfyUI's.
    load_package("comfyui_parallel_dit", root, hidden=root)
    sys.exit(importlib.import_module("comfyui_parallel_dit.dist_backend.cli.main").main())
