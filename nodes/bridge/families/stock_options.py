"""Turning what stock nodes change inside the model into plain data for the workers.

Each function takes what it understands out of the call's arguments or options. What is left over is refused.
"""

import inspect
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
# (the arguments, the options) -> further inputs
Extractor = Callable[[Fields, Fields], Fields]

_SKIPS = ("SkipLayerGuidanceDiT.execute.<locals>.skip", "SkipLayerGuidanceDiTSimple.execute.<locals>.skip")
_NAG = "NAGuidance.execute.<locals>.nag_attention_output_patch"


def is_stock(thing: Any, module: str, *names: str) -> bool:
    """Whether a function or class is one of these in `comfy_extras`, whose modules ComfyUI names after their paths."""
    home = str(getattr(thing, "__module__", "")).replace("\\", "/").replace(".", "/")
    return getattr(thing, "__qualname__", None) in names and home.endswith(f"comfy_extras/{module}")


def take_patches(options: Fields, kind: str, is_known: Callable[[Any], bool]) -> list[Any]:
    """Remove the patches of that kind from `options` and return them, if there is exactly one and it is known."""
    patches = dict(options.get("patches", {}))
    if len(found := patches.pop(kind, [])) != 1 or not is_known(found[0]):
        return []
    options["patches"] = patches
    return found


def skipped_blocks(fields: Fields, options: Fields) -> Fields:
    replaced = dict(options.get("patches_replace", {}).get("dit", {}))
    skipped = [key for key, patch in replaced.items() if is_stock(patch, "nodes_slg", *_SKIPS)]
    if not skipped:
        return {}
    others = {key: patch for key, patch in replaced.items() if key not in skipped}
    options["patches_replace"] = options["patches_replace"] | {"dit": others}
    return {"skipped": skipped}


def nag(fields: Fields, options: Fields) -> Fields:
    rows = list(options.get("cond_or_uncond", ()))
    for patch in take_patches(options, "attn1_output_patch", lambda each: is_stock(each, "nodes_nag", _NAG)):
        if 0 in rows and 1 in rows:
            settings = inspect.getclosurevars(patch).nonlocals
            indices = {"parts": len(rows), "positive": rows.index(0), "negative": rows.index(1)}
            return {"nag": {name: float(settings[f"nag_{name}"]) for name in ("scale", "alpha", "tau")} | indices}
    return {}


def scaled_rope(fields: Fields, options: Fields) -> Fields:
    rope = options.pop("rope_options", None)
    return {"rope": rope} if rope else {}


def control_residuals(fields: Fields, options: Fields) -> Fields:
    """The ControlNet has run in this process. It gives many blocks the same tensor, which is sent once."""
    control = fields.pop("control", None)
    if not control:
        return {}
    distinct = {id(each): each for listed in control.values() for each in listed if each is not None}
    numbers = {key: number for number, key in enumerate(distinct)}
    indices = {kind: [numbers.get(id(each)) for each in listed] for kind, listed in control.items()}
    return {"control": indices | {"tensors": list(distinct.values())}}
