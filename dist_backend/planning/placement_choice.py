"""Choosing a placement: the one that was asked for if it fits, and otherwise the fastest that does."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..utils.shares import capped
from . import planner
from .cost import ModelShape, Rates, Split, Work
from .placement import (
    Footprint,
    Placement,
    Room,
    requested_placement,
    with_most_kept,
    with_shards_by_room,
    with_stages_by_room,
)
from .plan import ALONE, PLACEMENTS, SHARDED, STAGED, WHOLE, Plan, divisors
from .traffic import Call, Links, row_chunks, traffic_of

# Weights stay where they are, unless another placement is predicted to be faster by this factor.
_WORTH_MOVING = 1.05
# Of weights that still would not all fit, no more are loaded unless there is room for this share more.
_WORTH_LOADING = 0.11


@dataclass(frozen=True)
class Demand:
    """What a model's calls ask of the devices."""

    # The bytes of one job on one device, and the part of that which each worker has when all compute together.
    activations: int
    share: float
    jobs: int = 1
    # Both are known once a call has been traced.
    shape: ModelShape | None = None
    work: Work | None = None
    # Those that suit the model and its patches.
    kinds: Collection[str] = PLACEMENTS
    # How many calls a run has.
    calls: int = 20
    # By rank, the most that the weights may take, after the workers have run out of memory with more.
    ceilings: Sequence[float] = ()


class Fit(NamedTuple):
    placement: Placement
    # By rank, the bytes that it leaves for activations.
    activations: Sequence[float]
    fits: bool
    # For each job. Until a call has been traced, only the weights' traffic. None if nothing had to be compared.
    seconds: float | None = None
    split: Split | None = None


@dataclass(frozen=True)
class Placer:
    plan: Plan
    footprint: Footprint
    demand: Demand
    # These measure, and are called only if there is a choice to make.
    rates: Callable[[], Rates]
    links: Callable[[], Links]
    current: Placement | None = None

    def choose(self, rooms: Sequence[Room]) -> Fit:
        asked = self._fit(requested_placement(self.plan, self.footprint), rooms)
        if self.plan.offload == "sequential" or not self.footprint.movable:
            return asked
        if asked.fits and asked.placement.kind in self._kinds:
            return asked
        best, *others = self.ranked(rooms) or [asked]
        if self.current is None:
            return best
        stays = (each for each in others if _is_laid_out_as(each.placement, self.current) and each.fits == best.fits)
        best = next((each for each in stays if (each.seconds or 0) <= _WORTH_MOVING * (best.seconds or 0)), best)
        gains = [after - before for before, after in zip(self.current.kept, best.placement.kept, strict=True)]
        is_about_the_same = best.placement.offloaded and all(0 <= each < _WORTH_LOADING for each in gains)
        is_kept = is_about_the_same and _is_laid_out_as(best.placement, self.current)
        return best._replace(placement=self.current) if is_kept else best

    def beside_others(self, rooms: Sequence[Room], emptied: Sequence[Room], other_bytes: float) -> Fit | None:
        """In the `rooms` that the job's other models leave, if it can all stay loaded and that is worth it.

        Otherwise it could have the `emptied` rooms, and those other bytes would be loaded again for each job.
        """
        if not any(each.fits and not each.placement.offloaded for each in self._candidates(rooms)):
            return None
        fit, rival = self.choose(rooms), self.choose(emptied)
        if not self._is_traced or fit.placement == rival.placement or not rival.fits:
            return fit
        loading = (other_bytes + self.footprint.movable) / max(each.host for each in self.links().speeds)
        beside, apart = (self._priced(each).seconds or 0 for each in (fit, rival))
        return fit if beside <= _WORTH_MOVING * (apart + loading / self.demand.calls) else None

    def ranked(self, rooms: Sequence[Room]) -> list[Fit]:
        """Best first."""
        found = list({repr(each.placement): each for each in self._candidates(rooms)}.values())
        if not self._is_traced:
            # Traffic alone would always favour a placement that leaves workers idle.
            together = [each for each in found if self._is_together(each.placement)]
            has_to_part = any(each.fits for each in found) and not any(each.fits for each in together)
            found = found if has_to_part else together or found
        # If none fits, the least sharded is still worth trying: the rooms are estimates.
        found = [each for each in found if each.fits] or found[:1]
        return sorted(map(self._priced, found), key=lambda each: each.seconds or 0) if found[1:] else found

    def priced(self, rooms: Sequence[Room]) -> list[Fit]:
        """As `ranked`, for a traced call, each with its time."""
        return [self._priced(each) for each in self.ranked(rooms)]

    @property
    def _is_traced(self) -> bool:
        return self.plan.automatic and self.demand.work is not None

    @property
    def _kinds(self) -> set[str]:
        plan, footprint, kinds = self.plan, self.footprint, {*self.demand.kinds} & {*self.plan.placements}
        if plan.stages > 1:
            return {STAGED}
        if plan.fsdp > 1 and footprint.is_shardable:
            return {SHARDED}
        is_open = plan.automatic and plan.ulysses == len(plan.devices) > 1 and not plan.machines
        suits = {
            WHOLE: True,
            SHARDED: footprint.is_shardable,
            STAGED: is_open and footprint.is_shardable and len(footprint.blocks) >= plan.ulysses,
            ALONE: is_open,
        }
        suits[STAGED] &= plan.exchange == "auto" and plan.compile != "cudagraphs" and all(footprint.blocks)
        return {kind for kind in kinds if suits[kind]}

    def _is_together(self, placement: Placement) -> bool:
        """Whether the workers share out each call as the plan has it."""
        return placement.alone is None and placement.applied_to(self.plan) == self.plan

    def _candidates(self, rooms: Sequence[Room]) -> Iterator[Fit]:
        plan, footprint, kinds = self.plan, self.footprint, self._kinds
        asked, ranks = requested_placement(plan, footprint), range(len(rooms))
        together, apart = (self._for_weights(each, rooms) for each in (asked, replace(asked, alone=0)))
        shared = kinds & {WHOLE, SHARDED} or {WHOLE, SHARDED} if plan.stages > 1 else kinds
        for shards in [asked.shards] if plan.fsdp > 1 or not footprint.is_shardable else divisors(plan.replicas):
            if (SHARDED if shards > 1 else WHOLE) in shared:
                layout = replace(asked, shards=shards)
                if plan.stages > 1 and not plan.stage_blocks and not self._fit(layout, rooms).fits:
                    layout = with_stages_by_room(layout, footprint, together, [1] * plan.stages)
                yield self._fit(with_shards_by_room(layout, footprint, together, plan.tensor), rooms)
        layouts = [replace(asked, alone=rank) for rank in ranks if ALONE in kinds]
        if STAGED in kinds and plan.stages == 1:
            layouts += [with_stages_by_room(asked, footprint, apart, each) for each in self._stage_speeds()]
        if self.current and self.current.kind in kinds and self._suits(self.current, asked):
            layouts.append(self.current)
        for layout in layouts:
            yield self._fit(with_most_kept(layout, footprint, self._for_weights(layout, rooms)), rooms)

    def _suits(self, earlier: Placement, asked: Placement) -> bool:
        """Whether a placement that may have been made for another plan or another LoRA could serve this one."""
        plan, counts = self.plan, earlier.stage_blocks
        is_as_asked = plan.replicas % earlier.shards == 0 and (plan.fsdp == 1 or earlier.shards == asked.shards)
        has_stages = len(counts) == earlier.applied_to(plan).stages and sum(counts) == len(self.footprint.blocks)
        return is_as_asked and (has_stages and plan.stage_blocks in ((), counts) if counts else plan.stages == 1)

    def _stage_speeds(self) -> list[Sequence[float]]:
        """Rows that follow one another want stages of equal times. A single row wants the most on the fastest card."""
        speeds = self.rates().believed_speeds if self._is_traced else ()
        if not (speeds and self.demand.work):
            return [[1] * len(self.plan.devices)]
        return [speeds, [each**8 for each in speeds]][: 1 + (row_chunks(self.demand.work.batch, len(speeds)) < 4)]

    def _activations(self, placement: Placement, rooms: Sequence[Room]) -> list[float]:
        """By rank. Shares of the tokens follow the devices' speeds, as far as their rooms allow."""
        plan, demand = self.plan, self.demand
        if not self._is_together(placement):
            return [demand.activations] * len(rooms)
        even, empty = demand.activations * demand.share, replace(placement, kept=(0.0,) * len(rooms), portions=())
        is_by_token = plan.by_speed and plan.ring * plan.ulysses == len(rooms) and demand.share * len(rooms) <= 1
        if plan.by_rows or not (is_by_token and even):
            return [even] * len(rooms)
        limits = [(each.size - empty.bytes_needed(self.footprint, rank)) / even for rank, each in enumerate(rooms)]
        speeds = self.rates().believed_speeds if self._is_traced else ()
        return [even * each for each in capped(speeds or [1] * len(rooms), limits)]

    def _for_weights(self, placement: Placement, rooms: Sequence[Room]) -> list[float]:
        left = map(Room.for_weights, rooms, self._activations(placement, rooms))
        return list(map(min, left, self.demand.ceilings or [math.inf] * len(rooms)))

    def _fit(self, placement: Placement, rooms: Sequence[Room]) -> Fit:
        left = self._for_weights(placement, rooms)
        fits = all(placement.bytes_needed(self.footprint, rank) <= left[rank] + 1 for rank in placement.ranks)
        activations = self._activations(placement, rooms)
        return Fit(placement, [each * (rank in placement.ranks) for rank, each in enumerate(activations)], fits)

    def _priced(self, fit: Fit) -> Fit:
        plan, demand, placement = self.plan, self.demand, fit.placement
        if not (self._is_traced and demand.shape and demand.work):
            traffic = traffic_of(placement, self.footprint, self.links())
            return fit._replace(seconds=max(each.seconds for each in traffic))
        call = Call(plan, self.footprint, demand.shape, demand.work, self.rates(), self.links())
        if placement.applied_to(plan) != plan:
            return fit._replace(seconds=call.staged(placement), split=Split())
        if placement.alone is not None:
            return fit._replace(seconds=call.shared(placement, split := Split(first=placement.alone)), split=split)
        splits = planner.with_exchanges(plan, planner.allowed(plan, demand.jobs, demand.work.batch, True), demand.shape)
        if len({*fit.activations}) > 1:
            splits = [each for each in splits if each.jobs == each.rows == 1] or splits
            call = call._replace(rates=call.rates.with_shares_of_at_most(fit.activations))
        times = {split: call.shared(placement, split) / split.jobs for split in splits}
        return fit._replace(seconds=min(times.values()), split=min(times, key=times.__getitem__))


def _is_laid_out_as(placement: Placement, other: Placement) -> bool:
    return replace(placement, kept=()) == replace(other, kept=())
