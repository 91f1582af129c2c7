"""The script that `verdicts.py` starts: `python boot.py COMFYUI FOLDER FAMILY...`."""

import importlib
import runpy
import sys
from pathlib import Path

PACKAGE = "parallel_dit_pack"

if __name__ == "__main__":
    here, (comfyui, folder, *families) = Path(__file__).resolve().parent, sys.argv[1:]
    pack = here.parents[2]
    runpy.run_path(str(pack / "dist_backend" / "worker" / "boot.py"))["load_package"](PACKAGE, pack, hidden=here)
    sys.path.insert(0, comfyui)
    args = importlib.import_module("comfy.cli_args").args
    # The attention that ComfyUI would choose for a CPU adds a boolean mask to the scores, as no GPU's does.
    args.cpu = args.use_pytorch_cross_attention = True
    importlib.import_module(f"{PACKAGE}.nodes.bridge.families.compare").main(Path(folder), families)
