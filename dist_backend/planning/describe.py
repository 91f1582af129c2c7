"""A plan in plain words: what each worker takes, and what the settings cost."""

import itertools
from typing import Any

from .config import LOSSY_KERNELS
from .plan import Plan


def roles(plan: Plan) -> list[dict[str, Any]]:
    """For each rank: its `device`, its `machine` in a pool, and which `part` it has of each thing that is shared."""
    # In the mesh's order, from the outside in.
    axes = {
        "blocks": plan.stages,
        "batch": plan.data,
        "prompts": plan.cfg,
        "work" if plan.automatic and plan.ring == 1 else "tokens": plan.ring * plan.ulysses,
        "layers": plan.tensor,
    }
    found = []
    for rank, indices in enumerate(itertools.product(*map(range, axes.values()))):
        shares = list(zip(axes, indices, axes.values(), strict=True))
        shares.append(("weights", rank // plan.tensor % plan.fsdp, plan.fsdp))
        parts = [{"what": what, "part": part, "of": count} for what, part, count in shares if count > 1]
        machine = rank // plan.machine_size if plan.machines else None
        found.append({"device": plan.devices[rank], "machine": machine, "parts": parts})
    return found


def remarks(plan: Plan) -> list[str]:
    lossy = {"PipeFusion": plan.stages > 1, "exchange_8bit": plan.in_8_bits, plan.kernel: plan.kernel in LOSSY_KERNELS}
    said = {
        "The planner picks the fastest exact split for each model and size.": plan.automatic and plan.ulysses > 1,
        "CPU workers suit only trials.": plan.devices[0] == "cpu",
        "One GPU is no faster than the stock loader.": len(plan.devices) == 1 and plan.devices[0] != "cpu",
        **{f"{name} changes the picture.": is_on for name, is_on in lossy.items()},
    }
    return [text for text, holds in said.items() if holds]
