"""What a finished run gained against one device, and the one change that would help it most."""

import math
from dataclasses import dataclass, replace

from .config import LOSSY_KERNELS
from .cost import ComputeRates, ModelShape, Rates, Split, Work, seconds
from .placement import Placement
from .plan import Plan

# For a machine that has not been measured. Only their proportions count. The key is whether the device is a GPU.
_TYPICAL = {True: ComputeRates(1.3e-14, 1.5e-14, 1.2e-12, 8e-6), False: ComputeRates(3e-11, 4e-11, 1e-10, 8e-6)}
_MUCH_WAITING = 0.2
# Of the speed-up that the number of workers could give.
_POOR_SHARE = 0.65
_ASK_THE_PLANNER = "Set ulysses_degree to 0 and the other degrees to 1, so that the planner finds the fastest split."
# A step cache finds little to skip in fewer steps.
_MANY_STEPS = 12


@dataclass(frozen=True)
class Sampled:
    """What a call of a model was, and how it was shared out."""

    model: str
    plan: Plan
    split: Split
    work: Work
    shape: ModelShape | None
    placement: Placement
    # None unless the planner has needed them.
    rates: Rates | None
    could_cache: bool


def useful_share(call: Sampled) -> float:
    """The share of the workers' computing that one device would do too. The rest is repeated on each, or is packing."""
    if call.shape is None or not call.shape.terms:
        return 1.0
    typical = _TYPICAL[call.plan.devices[0] != "cpu"]
    rates = call.rates or Rates(typical, typical, 0, 0)
    rates = replace(rates, link=math.inf, far_link=math.inf, latency=0, far_latency=0)
    # With so many chunks, no pipeline stage waits.
    shared = seconds(replace(call.plan, patches=10**6), call.split, call.work, call.shape, rates)
    alone = seconds(call.plan.undivided(), Split(), call.work, call.shape, rates)
    return min(1.0, alone * call.split.jobs / (shared * call.split.busy(call.plan)))


def best_change(call: Sampled, speedup: float, waiting: float, steps: int) -> str:
    """`waiting` is the share of their time that the workers spent waiting for each other."""
    plan, busy = call.plan, call.split.busy(call.plan)
    if plan.offload == "sequential":
        return "Every block is fetched again at each step. Set the config's offload to none, which keeps all that fits."
    if (placement := call.placement).offloaded:
        who = "the smaller device" if len({*placement.kept}) > 1 and placement.alone is None else "a device"
        remedy = "Use a smaller file, such as an fp8 one."
        if max(placement.kept[rank] for rank in placement.ranks) == 1:
            remedy = "The planner found that faster than leaving it out." if plan.automatic else _ASK_THE_PLANNER
        return f"{placement.offloaded:.0%} of the weights do not fit {who}, and are fetched at each step. {remedy}"
    if placement.alone is not None:
        return "One device does all the work, since the others are too small or too slow to help with this model."
    if plan.stages > 1 and not plan.has_stale_keys:
        return "The devices take turns, each with its own blocks. With CFG above 1 or a batch, they overlap."
    if len(plan.devices) == 1:
        return "Use a second GPU: set the config's devices to auto, if the machine has one."
    if busy < len(plan.devices):
        return (
            "Sharing this size among all the devices would be slower. To use them, make several results at once with "
            "the variations of KSampler (Parallel DiT)."
        )
    if waiting > _MUCH_WAITING:
        return f"The workers waited for {waiting:.0%} of the time. {_for_waiting(call)}"
    if speedup < _POOR_SHARE * busy:
        remedy = "Make several results at once, or larger ones." if plan.automatic else _ASK_THE_PLANNER
        return f"At this size, much of a step is repeated on each device. {remedy}"
    if call.could_cache and steps >= _MANY_STEPS:
        return "Add Step Cache (Parallel DiT), which skips most of some steps. It changes the picture."
    if plan.devices[0] != "cpu" and plan.kernel not in LOSSY_KERNELS:
        return "Set the config's attention_kernel to sage, if it is installed. It changes the picture slightly."
    return f"The workers computed for {1 - waiting:.0%} of the time, so only more devices or fewer steps would help."


def _for_waiting(call: Sampled) -> str:
    plan = call.plan
    if not plan.automatic or plan.ring * plan.tensor > 1:
        return _ASK_THE_PLANNER
    if plan.fsdp > 1:
        return "Set fsdp_degree to 1, so that the weights travel only if they do not fit."
    if call.placement.shards > 1:
        return "The weights travel at each step, since they do not fit one device. Use a smaller file."
    if not plan.by_speed:
        return "Turn on share_by_speed, in case one device is slower."
    if call.split.ring * call.split.ulysses > 1 and not plan.in_8_bits:
        return "Turn on exchange_8bit, which halves their traffic. It changes the picture slightly."
    return "Run the doctor, to find a slow link or device."
