"""ComfyUI builds its text encoders only at full size. For a file that asks, its own classes are built narrower."""

import inspect
import json

import comfy.sd
from safetensors import safe_open


def load_clip(*args, stock=comfy.sd.load_clip, **kwargs):
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    options = dict(given.get("model_options", {}))
    for path in given["ckpt_paths"]:
        with safe_open(path, "pt") as file:
            options |= json.loads((file.metadata() or {}).get("narrowed", "{}"))
    return stock(**given | {"model_options": options})


comfy.sd.load_clip = load_clip
