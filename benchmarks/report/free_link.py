"""A link to workers that do not exist, for timing rank 0's share alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...dist_backend.parallel.transport.interface import Handle


class FreeLink:
    """A stand-in transport and group that returns what it is sent. On a GPU it copies on a side stream."""

    name, rank = "free link", 0

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._device = size, device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @property
    def world(self) -> "FreeLink":
        return self

    def split(self, members: list[list[int]], is_for_weights: bool = False) -> "FreeLink":
        return FreeLink(len(members[0]), self._device)

    def progress(self) -> bool:
        return False

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int]) -> Handle:
        count = min(len(incoming), len(outgoing))
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            incoming[:count] = outgoing[:count]
            incoming[count:] = 0
        return self._stream.record_event() if self._stream else self

    def all_reduce(self, tensor: Tensor) -> None:
        """Does nothing: this rank's part is used as the sum."""

    def wait(self) -> None:
        """On the CPU an exchange is over when it starts."""
