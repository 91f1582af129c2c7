"""ComfyUI builds its text encoders only at full size. For a file that asks, its own classes are built narrower."""

import json

import comfy.sd
from safetensors import safe_open


def load_clip(ckpt_paths, *args, model_options=None, stock=comfy.sd.load_clip, **kwargs):
    options = dict(model_options or {})
    for path in ckpt_paths:
        with safe_open(path, "pt") as file:
            options |= json.loads((file.metadata() or {}).get("narrowed", "{}"))
    return stock(ckpt_paths, *args, model_options=options, **kwargs)


comfy.sd.load_clip = load_clip
