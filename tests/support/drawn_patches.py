"""Patches drawn from a grammar: where the state lives, what it is made of, how it is aliased, and when it changes."""

import json
import random
from dataclasses import dataclass, replace

from .cases import AXES, CASES, SPLITS, SWAPS, TOLERANCE, distance
from .comfy import PromptError
from .workflow import STOCK, Workflow

_VIEWS = ("itself", "whole", "row", "every other", "turned twice")
_MADE_INSIDE = ("tokens", "from tokens")
GRAMMAR = {
    "place": ("closure", "global", "module", "class", "object", "function", "library", "id", "slots", "defaults"),
    "site": ("patch_forward", "patch_class", "hook", "pre_hook", "global_hook", "replace_block"),
    "material": (
        "tensor",
        "on the device",
        "parameter",
        "array",
        "array and tensor",
        "tensor and array",
        *_MADE_INSIDE,
    ),
    # The largest is kept in the workers if it is made there, and is write-protected where others are hashed.
    "rows": (4, 5, 300),
    "written_through": _VIEWS,
    "read_through": _VIEWS,
    "write": ("scale", "roll", "one_value", "into_out", "through_data", "set_data"),
    "first_step": (0, 0, 1, 2),
    # The step at which it is made inside the model, or -1 for by the node.
    "made_at": (-1, -1, 0, 1),
    # The step at which it makes the model fall back.
    "locks_at": (None,) * 27 + (1, 2, 3),
    "reads_outside": (False, False, True),
    "others": (0,) * 7 + (130,),
}
_MOMENTS = ("inside", "before", "after", "between samplings")
_CONFIGS = {2: [*[AXES["ulysses"]] * 3, *SWAPS.values(), AXES["ring"], AXES["cfg"]], 3: [SPLITS["ulysses3"]]}
_BATCH = 50
_CASE = replace(CASES["wan_t2v"], shapes=((1, 16, 2, 6, 6),))


@dataclass(frozen=True)
class PatchDraw:
    number: int
    workers: int
    config: dict
    is_applied: bool
    # Without the check against stock, which would hide a fault of the mirror by falling back.
    is_trusted: bool
    patch: dict


def draw(number):
    rng = random.Random(f"patch {number}")
    patch = {name: rng.choice(choices) for name, choices in GRAMMAR.items()}
    patch["moments"] = rng.sample(_MOMENTS, rng.choice([1, 1, 2]))
    if patch["material"] in _MADE_INSIDE:
        patch["made_at"] = max(0, patch["made_at"])
    workers = rng.choices(list(_CONFIGS), (9, 1))[0]
    return PatchDraw(number, workers, rng.choice(_CONFIGS[workers]), rng.random() < 0.25, rng.random() < 0.8, patch)


def _sample(server, each, config):
    flow = Workflow(server, _CASE, STOCK if each.is_applied else config)
    flow.patch("TestDrawnPatch", description=json.dumps(each.patch), trusts=each.is_trusted)
    if each.is_applied and config:
        flow.apply(config)
    flow.sample(steps=2, cfg=3.0 if "use_cfg_parallel" in each.config else 1.0)
    return flow.sample(steps=2, cfg=3.0 if "use_cfg_parallel" in each.config else 1.0, denoise=0.7).run()


def compare_each(server, numbers):
    """Each draw, and what came of it. Stock makes a batch at a time, so that ComfyUI keeps each side's model loaded."""
    draws = sorted(map(draw, numbers), key=lambda each: (each.workers, each.is_applied, str(each.config)))
    for start in range(0, len(draws), _BATCH):
        batch = draws[start : start + _BATCH]
        for each, stock in zip(batch, [_sample(server, each, STOCK) for each in batch], strict=True):
            yield each, _compare(server, each, stock)
    server.ask("TestUndoPatches")


def _compare(server, each, stock):
    try:
        ours = _sample(server, each, each.config)
    except PromptError as error:
        return f"DIFFERS: {str(error)[:300]}"
    if not distance(ours, stock) < TOLERANCE:
        return f"DIFFERS: by {distance(ours, stock):.1e}"
    way = server.status()["way"]
    return "same" if way["engine"] == "comfyui" else f"same as stock, for {way['reason'][:110].replace(':', ',')}"
