"""What the rest of the backend asks of a transport."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...errors import ParallelDiTError


class LinkError(ParallelDiTError):
    """The workers cannot reach each other, or data arrived changed. Another transport may still work."""


class Handle(Protocol):
    def wait(self) -> object:
        """After this, what the device computes next sees the data that arrived."""


class Communicator(Protocol):
    """Some of the workers. Any two must start their common exchanges in the same order."""

    rank: int
    size: int

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int]) -> Handle:
        """Both tensors are flat and contiguous. The counts are their elements from and for each rank, in order."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the contiguous `tensor` with its sum over the ranks."""


class Transport(Protocol):
    name: str

    @property
    def world(self) -> Communicator: ...

    def split(self, members: list[list[int]], is_for_weights: bool = False) -> Communicator | None:
        """Each list of ranks becomes a group, and this worker's is returned. Every worker must make the call."""

    def progress(self) -> bool:
        """Move along the exchanges that need the host's help. Returns whether any is still under way."""
