"""What the pool asks of the process that owns it, whose own models may be on the workers' devices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..weights.model_spec import ModelSpec


class Neighbour(NamedTuple):
    """What the host's present job needs on one device, besides the model that is being placed. In bytes."""

    # Its other models' weights, and how many of those are on the device now.
    weights: float = 0
    loaded: int = 0
    # What they need free while they run.
    working: float = 0
    # The most of the workers' weights that the host has been seen to leave there, if it has ever asked for room.
    ceiling: float = float("inf")


class Neighbours(NamedTuple):
    by_device: Mapping[str, Neighbour]
    # The job's other models that the workers will hold, as a multiple of this one's size.
    on_workers: float = 0


class HostMemory:
    """That of a host with nothing on the devices."""

    def make_room(self, devices: Sequence[str], wanted: int, spares_neighbours: bool) -> None:
        """Free what you can of your own, until each of these devices has that many bytes free."""

    def neighbours(self, model: ModelSpec) -> Neighbours | None:
        """None if the job has no other model."""
        return None
