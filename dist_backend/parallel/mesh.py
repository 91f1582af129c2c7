"""The one owner of the process groups."""

import datetime
import functools
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .fsdp import ShardedBuffer
from .group import Group
from .meter import Meter

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
# The pool's watchdog ends a stall. torch's own timeouts know nothing of progress and must not fire first.
_NEVER = datetime.timedelta(days=7)


@dataclass(frozen=True)
class Axes:
    """One arrangement of the workers. A world rank is `(rows * ring + ring) * ulysses + ulysses`."""

    world: Group
    rows: Group
    ring: Group
    # Innermost, so that it joins neighbouring GPUs: it talks the most.
    ulysses: Group

    @property
    def sequence_size(self) -> int:
        return self.ring.size * self.ulysses.size

    @property
    def sequence_rank(self) -> int:
        return self.ring.rank * self.ulysses.size + self.ulysses.rank


def open_rendezvous() -> dist.TCPStore:
    """A store on a free loopback port. Left to itself, torch's would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def find_rendezvous(port: int) -> dist.TCPStore:
    return dist.TCPStore(_LOOPBACK, port, is_master=False)


class Mesh:
    """Joins the other workers, and arranges them in whatever shape a call asks for."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, meter: Meter) -> None:
        self.backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        self._through_host = device.type == "cuda" and self.backend == "gloo"
        if self._through_host and size > 1:
            log.warning(
                "This torch has no NCCL, so the GPUs talk through host memory. "
                "That is much slower: Linux or WSL has it."
            )
        self._meter, self._device = meter, device
        self._shardings: dict[int, DeviceMesh] = {}
        self._arrangements: dict[tuple[int, int, int], Axes] = {}
        dist.init_process_group(self.backend, store=store, rank=rank, world_size=size, timeout=_NEVER)
        assert dist.group.WORLD is not None
        self.world = Group(dist.group.WORLD, meter, self._through_host)

    def arranged(self, rows: int, ring: int, ulysses: int) -> Axes:
        """Every worker must ask for the same shapes in the same order."""
        shape = (rows, ring, ulysses)
        if shape not in self._arrangements:
            # Making groups is a collective too: if only some ranks get through it, the pool is unusable.
            self._meter.exchanges += 1
            names = ("rows", "ring", "ulysses")
            with self._meter.waiting():
                mesh = init_device_mesh("cuda" if self.backend == "nccl" else "cpu", shape, mesh_dim_names=names)
            self._arrangements[shape] = Axes(self.world, *(self._patient(mesh.get_group(name)) for name in names))
        return self._arrangements[shape]

    def sharding(self, shards: int) -> Callable[[int], ShardedBuffer]:
        """Makes buffers that are spread over each run of `shards` neighbouring workers.

        This is a second view of the same workers. It has groups of its own, so that attention never queues behind
        the next block's weights.
        """
        if shards not in self._shardings:
            self._meter.exchanges += 1
            ranks = torch.arange(self.world.size).view(-1, shards)
            with self._meter.waiting():
                groups: Any = [dist.new_subgroups_by_enumeration(each.tolist(), _NEVER)[0] for each in (ranks.T, ranks)]
            names = ("replicate", "shard")
            self._shardings[shards] = DeviceMesh.from_group(groups, self._device.type, ranks, mesh_dim_names=names)
        return functools.partial(ShardedBuffer, mesh=self._shardings[shards], device=self._device, meter=self._meter)

    def _patient(self, group: dist.ProcessGroup) -> Group:
        # A mesh's groups do not inherit the world's timeout. The function has a public name only in later torches.
        (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(_NEVER, group)
        return Group(group, self._meter, self._through_host)

    def for_call(self, batch: int, cfg: int, ring: int, ulysses: int) -> Axes:
        """CFG workers take their own batch rows if the rows divide evenly. If not, they join the sequence split."""
        return self.arranged(cfg, ring, ulysses) if batch % cfg == 0 else self.arranged(1, ring, cfg * ulysses)
