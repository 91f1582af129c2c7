"""Where the benchmarks and the tests look for ComfyUI."""

import os
from pathlib import Path


def find_comfyui() -> Path | None:
    """`COMFYUI_PATH`, else the ComfyUI that this pack is installed in, else where comfy-cli puts it."""
    if os.environ.get("COMFYUI_PATH"):
        folders = [Path(os.environ["COMFYUI_PATH"])]
    else:
        folders = [Path(__file__).resolve().parents[1].parent.parent, Path.home() / "comfy" / "ComfyUI"]
    return next((folder for folder in folders if (folder / "comfy" / "model_patcher.py").is_file()), None)


if __name__ == "__main__":
    print(find_comfyui() or "")
