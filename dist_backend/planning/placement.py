"""Where a model's weights are, device by device, and fitting each kind of placement into the devices' room."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import InputError
from ..protocol.codec import Struct
from ..utils.shares import consecutive, shares
from .plan import ALONE, SHARDED, STAGED, WHOLE, Plan

# The share of the weights that is kept moves in such steps, so that a small change in free memory moves no weights.
_STEPS = 20


class Footprint(Struct):
    """A model's sizes, in bytes."""

    # Weights that every worker keeps whole.
    fixed: int
    # Weights that can be sharded or offloaded, and the most of them that is fetched at once.
    movable: int
    largest_unit: int
    # Scratch for unpacking one quantised matrix.
    unpacking: int
    # Activations for each token.
    token: int
    # False where only the host's own code can hold the weights.
    is_shardable: bool = True
    # The movable weights of each block that stages can share out, in order.
    blocks: Sequence[int] = ()


class Room(NamedTuple):
    """The bytes that one device has for a model."""

    size: float
    # The most that all models' weights may take together, and this model's share of that.
    weights: float = math.inf
    share: float = 1

    def for_weights(self, activations: float) -> float:
        return self.share * min(self.size - activations, self.weights)


class Placement(Struct):
    # By rank, the share of its movable weights that stays on the device. The rest is read at each step.
    kept: Sequence[float]
    shards: int = 1
    # By rank, its shard's size, where an even one's is 1. Empty if all are even.
    portions: Sequence[float] = ()
    # How many blocks each stage has. Empty if there are no stages.
    stage_blocks: Sequence[int] = ()
    # The only rank that has any weights, if just one does.
    alone: int | None = None

    @property
    def kind(self) -> str:
        return (
            ALONE if self.alone is not None else STAGED if self.stage_blocks else SHARDED if self.shards > 1 else WHOLE
        )

    @property
    def ranks(self) -> Sequence[int]:
        """Those that have weights."""
        return range(len(self.kept)) if self.alone is None else [self.alone]

    @property
    def offloaded(self) -> float:
        """The share of its weights that the fullest device lacks."""
        return 1 - min(self.kept)

    def stage_of(self, rank: int) -> int:
        return rank * max(1, len(self.stage_blocks)) // len(self.kept)

    def applied_to(self, plan: Plan) -> Plan:
        """The plan under which the workers compute with these weights."""
        if len(self.stage_blocks) > plan.stages:
            return replace(plan, ulysses=1, stages=plan.ulysses, patches=1, automatic=False)
        return plan

    def used_bytes(self, footprint: Footprint, rank: int) -> float:
        """The movable weights that this rank computes with."""
        if rank not in self.ranks or not self.stage_blocks:
            return footprint.movable * (rank in self.ranks)
        first = sum(self.stage_blocks[: (stage := self.stage_of(rank))])
        own = footprint.blocks[first : first + self.stage_blocks[stage]]
        return footprint.movable - sum(footprint.blocks) + sum(own)

    def part_of(self, rank: int) -> float:
        """The share of those that this rank has to provide."""
        return (self.portions[rank] if self.portions else 1) / self.shards

    def bytes_needed(self, footprint: Footprint, rank: int) -> int:
        """The bytes that the weights take on this rank's device, before activations."""
        kept, part = self.kept[rank], self.part_of(rank)
        # One unit is in use while the next arrives.
        passing = 2 * footprint.largest_unit * ((self.shards > 1) + (kept < 1) * part)
        total = footprint.fixed + footprint.unpacking + self.used_bytes(footprint, rank) * part * kept + passing
        return int(total) * (rank in self.ranks)

    def streamed_bytes(self, footprint: Footprint, rank: int) -> float:
        """What this rank reads from the host at each step."""
        return self.used_bytes(footprint, rank) * self.part_of(rank) * (1 - self.kept[rank])

    def __str__(self) -> str:
        parts = [f"on worker {self.alone} alone"] * (self.alone is not None)
        if self.stage_blocks:
            parts.append(f"in stages of {' and '.join(map(str, self.stage_blocks))} blocks")
        if self.shards > 1:
            sizes = f" by room ({_percentages(map(self.part_of, self.ranks))})" * bool(self.portions)
            parts.append(f"sharded over {self.shards} workers{sizes}")
        if self.offloaded:
            parts.append(f"{_percentages(1 - self.kept[rank] for rank in self.ranks)} offloaded")
        return ", ".join(parts) or "whole on each worker"


def _percentages(values: Iterable[float]) -> str:
    return by_device(f"{each:.0%}" for each in values)


def by_device(texts: Iterable[str]) -> str:
    """One for each device, or just one if all are the same."""
    return listed[0] if len({*(listed := list(texts))}) == 1 else " and ".join(listed)


def require_stages(plan: Plan, blocks: int, model: str) -> None:
    if plan.stages > max(1, blocks):
        raise InputError(
            f"pipefusion_parallel_degree is {plan.stages}, but {model} has only {blocks} block(s). "
            f"Set it to {max(1, blocks)} or less."
        )
    if plan.stages > 1 and plan.stage_blocks and sum(plan.stage_blocks) != blocks:
        raise InputError(
            f"attn_layer_num_for_pp adds up to {sum(plan.stage_blocks)} blocks, but {model} has {blocks}. "
            f"Set it to {','.join(map(str, shares(blocks, plan.stages)))}, or leave it empty."
        )


def requested_placement(plan: Plan, footprint: Footprint) -> Placement:
    kept = (0.0 if plan.offload == "sequential" else 1.0,) * len(plan.devices)
    counts = plan.stage_blocks or shares(len(footprint.blocks), plan.stages) if plan.stages > 1 else ()
    return Placement(kept, plan.fsdp if footprint.is_shardable else 1, (), tuple(counts))


def with_most_kept(placement: Placement, footprint: Footprint, rooms: Sequence[float]) -> Placement:
    """`rooms` are each rank's bytes for weights."""
    whole, empty = (replace(placement, kept=(each,) * len(rooms)) for each in (1.0, 0.0))

    def most(rank: int) -> float:
        if whole.bytes_needed(footprint, rank) <= max(0, rooms[rank]):
            return 1.0
        spare, own = rooms[rank] - empty.bytes_needed(footprint, rank), empty.streamed_bytes(footprint, rank)
        return max(0, _STEPS * spare // own) / _STEPS if own else 1.0

    kept = tuple(map(most, range(len(rooms))))
    if not footprint.is_shardable:
        # The host's values may depend on what it has offloaded, and all the workers must have the same ones.
        kept = tuple(min(kept) if rank in placement.ranks else 1.0 for rank in range(len(kept)))
    return replace(placement, kept=kept)


def with_shards_by_room(placement: Placement, footprint: Footprint, rooms: Sequence[float], tensor: int) -> Placement:
    """Shards stay even unless that would offload more."""
    even, size = with_most_kept(replace(placement, portions=()), footprint, rooms), placement.shards * tensor
    spare = [max(1, each - footprint.fixed - footprint.unpacking - 2 * footprint.largest_unit) for each in rooms]
    portions = tuple(size * each / sum(spare[rank - rank % size :][:size]) for rank, each in enumerate(spare))
    uneven = with_most_kept(replace(placement, portions=portions), footprint, rooms)
    before, after = (sum(each.streamed_bytes(footprint, rank) for rank in each.ranks) for each in (even, uneven))
    is_better = before and (not after or before - after > footprint.movable / _STEPS)
    return uneven if placement.shards > 1 and is_better else even


def with_stages_by_room(
    placement: Placement, footprint: Footprint, rooms: Sequence[float], speeds: Sequence[float]
) -> Placement:
    """One stage for each of `speeds`. Their blocks follow those speeds, as far as the rooms allow."""
    size, sizes = len(rooms) // len(speeds), footprint.blocks
    others = footprint.fixed + footprint.unpacking + 2 * footprint.largest_unit * (placement.shards > 1)
    limits = [
        max(1, (min(rooms[first : first + size]) - others) * placement.shards - footprint.movable + sum(sizes))
        for first in range(0, len(rooms), size)
    ]
    counts = consecutive(sizes, speeds, limits) or consecutive(sizes, limits, [math.inf] * len(limits))
    return replace(placement, stage_blocks=tuple(counts))
