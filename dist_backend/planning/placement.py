"""Choosing where a model's weights go: whole on each device, sharded, or partly left in the file."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..protocol.codec import Struct
from .plan import Plan, divisors

# A text encoder needs this much beside its weights.
_ENCODER_ACTIVATIONS = 2**30
# ComfyUI's own GPU also gets the stock VAE and ControlNets, so it must have this much more room than another.
_MAIN_GPU_LEAD = 2**31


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


class Placement(Struct):
    shards: int = 1
    # The share of the movable weights that stays on the devices. The rest is read at each step.
    kept: float = 1.0

    def bytes_needed(self, footprint: Footprint) -> int:
        """The bytes that the weights take on each device, before activations."""
        # One unit is in use while the next arrives.
        passing = 2 * footprint.largest_unit * ((self.shards > 1) + (self.kept < 1) / self.shards)
        return int(footprint.fixed + footprint.unpacking + footprint.movable * self.kept / self.shards + passing)

    def seconds(self, footprint: Footprint, speeds: "TransferSpeeds") -> float:
        """The time spent moving weights in a step. Compute hides some of it, the same amount whatever the placement."""
        share = footprint.movable / self.shards
        return share * (self.shards - 1) / speeds.link + share * (1 - self.kept) / speeds.host

    def __str__(self) -> str:
        parts = [f"sharded over {self.shards} workers"] * (self.shards > 1)
        parts += [f"{1 - self.kept:.0%} offloaded"] * (self.kept < 1)
        return " and ".join(parts) or "whole on each worker"


class TransferSpeeds(Struct):
    """Bytes a second into one device, while all do the same."""

    # From the other workers.
    link: float
    # From the model's file.
    host: float


def requested_placement(plan: Plan, footprint: Footprint) -> Placement:
    return Placement(plan.fsdp if footprint.is_shardable else 1, 0.0 if plan.offload == "sequential" else 1.0)


def choose_placement(plan: Plan, footprint: Footprint, room: int, measure: Callable[[], TransferSpeeds]) -> Placement:
    """The requested placement if it fits in `room` bytes, else the fastest that does. An FSDP degree over 1 is kept."""
    asked = requested_placement(plan, footprint)
    if not asked.kept or not footprint.movable or asked.bytes_needed(footprint) <= room:
        return asked
    degrees = [asked.shards] if plan.fsdp > 1 or not footprint.is_shardable else divisors(plan.replicas)
    options = [_most_kept(shards, footprint, room) for shards in degrees]
    # If none fits, the smallest is still worth trying: the room is an estimate.
    options = [each for each in options if each.bytes_needed(footprint) <= room] or options[:1]
    if len(options) == 1:
        return options[0]
    speeds = measure()
    return min(options, key=lambda each: each.seconds(footprint, speeds))


def _most_kept(shards: int, footprint: Footprint, room: int) -> Placement:
    if Placement(shards).bytes_needed(footprint) <= room:
        return Placement(shards)
    spare = room - Placement(shards, 0.0).bytes_needed(footprint)
    # In twentieths, so that a small change in free memory moves no weights.
    return Placement(shards, max(0, 20 * spare * shards // footprint.movable) / 20)


class GpuRoom(NamedTuple):
    # The bytes that other programs leave.
    size: int
    has_worker: bool


def freest_gpu(rooms: Sequence[GpuRoom], encoder_bytes: int, main: int) -> int:
    """Where a text encoder displaces the least: on a GPU with no worker if it fits there, else on the largest."""

    def merit(number: int) -> tuple[bool, int]:
        size, has_worker = rooms[number]
        is_alone = not has_worker and size >= encoder_bytes + _ENCODER_ACTIVATIONS
        return is_alone, size - _MAIN_GPU_LEAD * (number == main)

    return max(range(len(rooms)), key=merit)
