"""A plan in plain words: what each worker takes, and what the settings cost."""

import itertools
from typing import Any

from ..utils.system import usable_cores
from .config import LOSSY_KERNELS
from .cost import Split
from .plan import Plan

# Its name among the things that a call may have to leave out.
RUN_CACHE = "the run cache"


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


def in_words(plan: Plan, split: Split) -> list[str]:
    """What the devices did under the split that ran, for someone who does not know the degrees."""
    busy, tokens = split.busy(plan), split.ring * split.ulysses
    device = "CPU worker" if plan.devices[0] == "cpu" else "GPU"
    if busy == 1:
        return [f"One {device} does all the work." + " The planner found that fastest." * (len(plan.devices) > 1)]
    who = f"{busy} of the {len(plan.devices)}" if busy < len(plan.devices) else busy
    said = {
        f"{who} {device}s share the work.": True,
        f"{split.jobs} results are made side by side.": split.jobs > 1,
        f"The batch, with its negative prompt if it has one, is dealt out in {split.rows} parts.": split.rows > 1,
        f"Each picture or video is cut into {tokens} parts.": tokens > 1,
        f"Each layer is cut into {plan.tensor} parts.": plan.tensor > 1,
        f"The model's blocks form a pipeline of {plan.stages} stages.": plan.stages > 1,
    }
    return [text for text, holds in said.items() if holds]


def degrees(plan: Plan, split: Split) -> str:
    """The degrees that ran. A plan's own are only what the config allows."""
    stages = "PipeFusion" if plan.has_stale_keys else "exact stages"
    parts = [f"{name} {each}" for name, each in (("tensor", plan.tensor), (stages, plan.stages)) if each > 1]
    return " x ".join([str(split)] * (split.workers > 1 or not parts) + parts)


def remarks(plan: Plan) -> list[str]:
    lossy = {
        "PipeFusion": plan.has_stale_keys,
        "exchange_8bit": plan.in_8_bits,
        plan.kernel: plan.kernel in LOSSY_KERNELS,
    }
    said = {
        "The planner picks the fastest exact split for each model and size.": plan.automatic and plan.ulysses > 1,
        "CPU workers suit only trials.": plan.devices[0] == "cpu",
        "One GPU is no faster than the stock loader.": len(plan.devices) == 1 and plan.devices[0] != "cpu",
        **{f"{name} changes the picture.": is_on for name, is_on in lossy.items()},
    }
    return [text for text, holds in said.items() if holds]


def warnings(plan: Plan) -> list[str]:
    """Settings that run, and that the user hardly wants."""
    workers, cores = len(plan.devices), usable_cores()
    if plan.devices[0] != "cpu" or plan.machines or workers <= cores:
        return []
    return [f"{workers} CPU workers on {cores} core(s) are slower than {cores}, and take more RAM. Lower the degrees."]
