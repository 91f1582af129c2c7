"""NCCL and gloo, through torch.distributed."""

# Some builds of torch lack the classes that are named here.
from __future__ import annotations

import datetime
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .interface import Handle

_LOOPBACK = "127.0.0.1"
# The pool's watchdog holds every wait to the config's deadline. torch's own timeouts must not fire first.
_NEVER = datetime.timedelta(days=7)
# Windows' builds of torch have no libuv.
_STORE_OPTIONS: dict[str, Any] = {"timeout": _NEVER, "use_libuv": sys.platform != "win32"}


def open_rendezvous(address: str | None = None) -> dist.TCPStore:
    """A store on a free port, of loopback by default. Left to itself, torch's would listen on every interface."""
    listener = socket.create_server((address or _LOOPBACK, 0))
    host, port = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), **_STORE_OPTIONS
    )


def find_rendezvous(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, is_master=False, **_STORE_OPTIONS)


def rendezvous_in_file(path: str) -> dist.Store:
    store = dist.FileStore(path)
    store.set_timeout(_NEVER)
    return store


class ProcessGroups:
    def __init__(self, backend: str, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.name = backend
        self._kind = HostStagedGroup if device.type == "cuda" and backend == "gloo" else ProcessGroup
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_NEVER)
        self.world = self._kind(dist.group.WORLD)

    def split(self, members: list[list[int]], is_for_weights: bool = False) -> ProcessGroup | None:
        group = dist.new_subgroups_by_enumeration(members, _NEVER)[0]
        return None if group is None else self._kind(group)

    def progress(self) -> bool:
        """There is nothing to do: NCCL has its own streams, and gloo its own threads."""
        return False


class ProcessGroup:
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int]) -> Handle:
        width = outgoing.element_size()
        return dist.all_to_all_single(  # type: ignore[return-value]
            _as_bytes(incoming),
            _as_bytes(outgoing),
            [count * width for count in receive],
            [count * width for count in send],
            group=self.group,
            async_op=True,
        )

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)


class HostStagedGroup(ProcessGroup):
    """For GPUs that are joined by gloo, which is given only pinned host memory."""

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int]) -> Handle:
        arriving, leaving = _on_host(incoming), _on_host(outgoing).copy_(outgoing)
        return _Staged(super().all_to_all(arriving, leaving, receive, send), arriving, leaving, incoming)

    def all_reduce(self, tensor: Tensor) -> None:
        super().all_reduce(staged := _on_host(tensor).copy_(tensor))
        tensor.copy_(staged, non_blocking=True)


@dataclass(frozen=True)
class _Staged:
    work: Handle
    arriving: Tensor
    leaving: Tensor
    target: Tensor

    def wait(self) -> None:
        self.work.wait()
        self.target.copy_(self.arriving, non_blocking=True)


def _on_host(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)


def _as_bytes(flat: Tensor) -> Tensor:
    # gloo knows only some dtypes. A tensor of under two elements may have any stride, which a view would refuse.
    return (flat if flat.numel() > 1 else flat.as_strided(flat.shape, (1,))).view(torch.uint8)
