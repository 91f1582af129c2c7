"""What the planner would do with a model on some devices, and what that gains over the best of them alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import planner
from .cost import ModelShape, Rates, Split, Work
from .placement import Footprint, Placement, Room, with_most_kept
from .placement_choice import Demand, Fit, Placer
from .plan import Plan
from .planner import Option
from .traffic import Call, Links


@dataclass(frozen=True)
class Devices:
    """Measured or assumed."""

    # By rank, the bytes that a worker could have.
    sizes: Sequence[float]
    rates: Rates
    links: Links


@dataclass(frozen=True)
class Advice:
    chosen: Fit
    # Every placement that was compared, best first, and the splits that suit the chosen one.
    placements: list[Fit]
    options: list[Option]
    # The best device alone, which offloads what does not fit, and its seconds a call.
    best_rank: int
    best_seconds: float
    # Whether the job's other models stay loaded too.
    keeps_others: bool


def advise(
    plan: Plan,
    footprint: Footprint,
    shape: ModelShape,
    work: Work,
    devices: Devices,
    beside: Sequence[Room] = (),
    other_bytes: float = 0,
) -> Advice:
    """`beside` are the rooms that the job's other models would leave, and `other_bytes` is their size."""

    def needs(split: Split) -> int:
        return planner.activation_bytes(plan, split, work, shape, footprint.token)

    alone = shape.tokens(work, Split()) * footprint.token
    demand = Demand(alone, min(map(needs, planner.allowed(plan, 1, work.batch, True))) / max(1, alone), 1, shape, work)
    placer = Placer(plan, footprint, demand, lambda: devices.rates, lambda: devices.links)
    emptied = list(map(Room, devices.sizes))
    kept_beside = placer.beside_others(beside, emptied, other_bytes) if beside else None
    rooms, chosen = (beside, kept_beside) if kept_beside else (emptied, placer.choose(emptied))
    placement, call = chosen.placement, Call(plan, footprint, shape, work, devices.rates, devices.links)
    if placement.applied_to(plan) != plan:
        options = [Option(Split(), call.staged(placement), alone, chosen.fits)]
    else:
        splits = planner.under(placement, plan, 1, work.batch, shape, devices.rates)
        left = [room.size - placement.bytes_needed(footprint, rank) for rank, room in enumerate(rooms)]
        fitting = planner.fitting(plan, splits, needs, left)
        options = [Option(each, call.shared(placement, each), needs(each), each in fitting) for each in splits]
        options.sort(key=lambda each: (not each.fits, each.seconds))

    def by_itself(rank: int) -> float:
        layout = Placement((1.0,) * len(emptied), alone=rank)
        fitted = with_most_kept(layout, footprint, [each.for_weights(alone) for each in emptied])
        return call._replace(plan=plan.undivided()).shared(fitted, Split(first=rank))

    seconds, best = min((by_itself(rank), rank) for rank in range(len(emptied)))
    compared = placer.priced(rooms) if plan.automatic and chosen.seconds is not None else []
    return Advice(chosen, compared, options, best, seconds, kept_beside is not None)
