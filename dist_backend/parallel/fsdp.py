"""A buffer of bytes that torch's FSDP2 keeps in shards and gathers when asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from ..weights.store.flat_buffer import ALIGNMENT
from .stats import CommStats

# FSDP in torch 2.8 takes no integer parameter. It only ever copies these, which keeps every bit.
_CARRIER = torch.float32


def device_mesh(replicate: Any, shard: Any, ranks: Tensor, device: torch.device) -> DeviceMesh:
    """A mesh with the two axes that HSDP needs, each made from a `ProcessGroup`."""
    groups = [replicate.group, shard.group]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))


class ShardedBuffer:
    def __init__(self, size: int, mesh: DeviceMesh, device: torch.device, stats: CommStats) -> None:
        self._shards, self._stats, self._on_stream = mesh.size(1), stats, device.type == "cuda"
        # All store as many bytes, so the last may reach past `size`.
        share, rank = -(-size // (self._shards * ALIGNMENT)) * ALIGNMENT, mesh.get_local_rank("shard")
        self.span = range(rank * share, (rank + 1) * share)
        words = torch.empty(len(self.span) * self._shards // _CARRIER.itemsize, dtype=_CARRIER, device="meta")
        holder: Any = nn.Module()
        holder.words = nn.Parameter(words, requires_grad=False)
        fully_shard(holder, mesh=mesh)
        self._module: Any = holder
        holder.to_empty(device=device)
        if dist.get_backend(mesh.get_group("shard")) == "gloo" and hasattr(holder, "set_custom_all_gather"):
            holder.set_custom_all_gather(_GatherInPlace())
        self._share = holder.get_parameter("words").to_local().detach().view(torch.uint8)
        self._gathering: Any = None
        self.free()

    def share(self) -> Tensor:
        if not self._share.untyped_storage().nbytes():
            self._share.untyped_storage().resize_(len(self.span))
        return self._share

    def free(self) -> None:
        # FSDP still holds the tensor, so only its storage is freed, as FSDP itself does with gathered ones.
        self._share.untyped_storage().resize_(0)

    def request(self) -> None:
        self._stats.exchanges += 1
        self._stats.sent_bytes += len(self.span) * (self._shards - 1)
        with _with_versions():
            self._gathering = self._module.unshard(async_op=True)

    def open(self) -> Tensor:
        self._wait()
        return self._module.words.detach().view(torch.uint8)

    def close(self) -> None:
        self._wait()
        self._module.reshard()

    def _wait(self) -> None:
        gathering, self._gathering = self._gathering, None
        if gathering is not None:
            with _with_versions():
                self._stats.wait(gathering.wait, self._on_stream)


@contextmanager
def _with_versions() -> Iterator[None]:
    """Leave inference mode: FSDP reads its tensors' version counters, which tensors made in that mode lack."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class _GatherInPlace:
    """An all-gather made of broadcasts, because gloo's own makes one more copy of the block."""

    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool) -> Any:
        # FSDP has already put this rank's share in its place in the output.
        shares = enumerate(output_tensor.chunk(group.size()))
        return _Together([dist.broadcast(share, group=group, group_src=rank, async_op=True) for rank, share in shares])


class _Together(dist.Work):
    def __init__(self, works: list[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: Any = None) -> bool:
        while self._works:
            self._works.pop().wait()
        return True
