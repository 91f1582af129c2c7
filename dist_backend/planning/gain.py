"""The one change that would help a finished run most."""

from dataclasses import dataclass

from .config import LOSSY_KERNELS
from .cost import Split
from .placement import Placement
from .plan import Plan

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
    placement: Placement
    could_cache: bool


def best_change(call: Sampled, speedup: float | None, waiting: float, steps: int) -> str:
    """`speedup` is None unless measured. `waiting` is the share of their time that the workers waited."""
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
    if speedup is not None and speedup < _POOR_SHARE * busy:
        remedy = "Make several results at once, or larger ones." if plan.automatic else _ASK_THE_PLANNER
        return f"At this size, much of a step is repeated on each device. {remedy}"
    if call.could_cache and steps >= _MANY_STEPS:
        return "Add Step Cache (Parallel DiT), which skips most of some steps. It changes the picture."
    if plan.devices[0] != "cpu" and plan.kernel not in LOSSY_KERNELS:
        return "Set the config's attention_kernel to sage, if it is installed. It changes the picture slightly."
    if speedup is None:
        return f"The workers computed for {1 - waiting:.0%} of the time. Time one device, to see what they gain."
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
