"""What would be chosen for a model and a size, without running it."""

from dataclasses import dataclass

from .. import planner
from ..cost import Split, Work
from ..placement import Placement
from ..plan import Plan
from .calls import Calls
from .model import ModelSpec
from .models import Models


@dataclass(frozen=True)
class Advice:
    placement: Placement
    # On each device.
    weight_bytes: int
    free_bytes: int
    # Best first.
    options: list[planner.Option]
    one_worker_seconds: float


def advise(models: Models, calls: Calls, spec: ModelSpec, plan: Plan, work: Work) -> Advice:
    model, free = models.open(spec, plan), models.free_bytes(plan) + models.weight_bytes
    least = min(calls.needs(model, plan, work, split) for split in planner.allowed(plan, 1, work.batch, everyone=True))
    placement = models.choose_placement(model, plan, model.footprint, free - least)
    weights = placement.bytes_needed(model.footprint)
    splits = planner.allowed(plan, 1, work.batch, everyone=placement.shards * plan.tensor * plan.stages > 1)
    everything = Plan(plan.devices, len(plan.devices), kernel=plan.kernel, patience=plan.patience)
    (alone,) = calls.options(model, everything, work, [Split()], free)
    return Advice(placement, weights, free, calls.options(model, plan, work, splits, free - weights), alone.seconds)
