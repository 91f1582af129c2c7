"""Some workers, and how they talk: an uneven all-to-all of bytes, and a sum.

Ulysses, ring, pipelines and gathering are all written with the first. It is the one collective that both NCCL and
gloo do at uneven sizes, so the CPU tests exercise every exchange that a GPU makes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .meter import Meter


@dataclass
class Transfer:
    """An exchange under way."""

    work: Any
    # Kept so that its memory is not reused while it is being read.
    outgoing: Tensor | None
    incoming: Tensor
    device: torch.device
    meter: Meter

    def wait(self) -> Tensor:
        """What arrived, flat, in the order of the senders' ranks."""
        if self.work is not None:
            with self.meter.waiting(on_stream=self.incoming.is_cuda):
                self.work.wait()
        self.work = self.outgoing = None
        return self.incoming.to(self.device, non_blocking=True)


class Group:
    def __init__(self, process_group: dist.ProcessGroup | None, meter: Meter, through_host: bool = False) -> None:
        """With no process group it is this worker alone. `through_host` is for GPUs that are joined by gloo."""
        self._group = process_group
        self._meter = meter
        self._through_host = through_host
        self.rank: int = dist.get_rank(process_group) if process_group else 0
        self.size: int = dist.get_world_size(process_group) if process_group else 1
        self._mesh: Any = None

    def exchange(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Transfer:
        """Start sending the next `send[i]` elements of `flat` to each rank i, and receiving `receive[i]` from it."""
        device, width = flat.device, flat.element_size()
        if self._group is None:
            return Transfer(None, None, flat, device, self._meter)
        if self._through_host:
            flat = torch.empty(flat.shape, dtype=flat.dtype, pin_memory=flat.is_cuda).copy_(flat)
        incoming = torch.empty(sum(receive), dtype=flat.dtype, device=flat.device, pin_memory=flat.device != device)
        self._meter.exchanges += 1
        self._meter.sent_bytes += (sum(send) - send[self.rank]) * width
        work = dist.all_to_all_single(
            _as_bytes(incoming),
            _as_bytes(flat),
            [count * width for count in receive],
            [count * width for count in send],
            group=self._group,
            async_op=True,
        )
        return Transfer(work, flat, incoming, device, self._meter)

    @contextmanager
    def counted_once(self) -> Iterator[None]:
        """For a number of exchanges that depends on sizes, and so may differ from other groups'."""
        before = self._meter.exchanges
        yield
        self._meter.exchanges = before + 1

    def only(self, rank: int, count: int) -> list[int]:
        """Sizes for an exchange that involves one other rank."""
        return [count if other == rank % self.size else 0 for other in range(self.size)]

    def meet(self, device: torch.device) -> None:
        """Hold this rank's device until every rank has got here."""
        if self.size > 1:
            self.all_gather(torch.zeros(1, dtype=torch.uint8, device=device))

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked. They must have the same shape."""
        sizes = [tensor.numel()] * self.size
        return self.exchange(tensor.flatten().repeat(self.size), sizes, sizes).wait().view(self.size, *tensor.shape)

    def total(self, part: Tensor) -> Tensor:
        """The sum of every rank's `part`."""
        from torch.distributed.tensor import DeviceMesh, DTensor, Partial

        assert self._group is not None
        self._mesh = self._mesh or DeviceMesh.from_group(self._group, part.device.type)
        self._meter.exchanges += 1
        self._meter.sent_bytes += 2 * part.nbytes * (self.size - 1) // self.size
        with self._meter.waiting(on_stream=part.is_cuda):
            return DTensor.from_local(part.contiguous(), self._mesh, [Partial()], run_check=False).full_tensor()


def _as_bytes(flat: Tensor) -> Tensor:
    # gloo knows only some dtypes. The strides are restated because a tensor of under two elements may have any.
    return flat.contiguous().as_strided(flat.shape, (1,)).view(torch.uint8)
