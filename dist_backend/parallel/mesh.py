"""The one owner of the process groups."""

import datetime
import functools
import logging
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..cost import Split
from .fsdp import ShardedBuffer
from .group import Group
from .meter import Meter
from .pipeline import Stage

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
# The pool's watchdog ends a stall. torch's own timeouts know nothing of progress and must not fire first.
_NEVER = datetime.timedelta(days=7)


@dataclass(frozen=True)
class Axes:
    """This worker's place in one arrangement. From the outside in: stage, team, rows, ring, Ulysses, tensor.

    The axes that talk the most are innermost, so that they join neighbouring GPUs.
    """

    # The workers that share one sampling's rows and tokens, and which sampling it is.
    team: Group
    team_number: int
    rows: Group
    ring: Group
    ulysses: Group
    # Across teams and rows, which otherwise exchange nothing until the end.
    abreast: Group
    # The team, with those that have the other parts of its layers.
    deciders: Group
    # It answers for its team.
    leads: bool

    @property
    def sequence_size(self) -> int:
        return self.ring.size * self.ulysses.size

    @property
    def sequence_rank(self) -> int:
        return self.ring.rank * self.ulysses.size + self.ulysses.rank


def open_rendezvous(address: str | None = None) -> dist.TCPStore:
    """A store on a free port, of loopback by default. Left to itself, torch's would listen on every interface."""
    listener = socket.create_server((address or _LOOPBACK, 0))
    host, port = listener.getsockname()
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def find_rendezvous(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, is_master=False)


class Mesh:
    """Joins the other workers, and arranges them in whatever shape a call asks for.

    Every worker must ask for the same things in the same order, because making a group is a collective.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, meter: Meter) -> None:
        self.backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        self._through_host = device.type == "cuda" and self.backend == "gloo"
        if self._through_host and size > 1:
            log.warning(
                "This torch has no NCCL, so the GPUs talk through host memory. "
                "That is much slower: Linux or WSL has it."
            )
        self.meter, self._device = meter, device
        self._shardings: dict[tuple[int, int], DeviceMesh] = {}
        self._arrangements: dict[tuple[Split, int, int], Axes | None] = {}
        self._groups: dict[str, Any] = {}
        dist.init_process_group(self.backend, store=store, rank=rank, world_size=size, timeout=_NEVER)
        assert dist.group.WORLD is not None
        self.world = Group(dist.group.WORLD if size > 1 else None, meter, self._through_host)

    def arranged(self, split: Split, stages: int = 1, tensor: int = 1) -> Axes | None:
        """None for a worker that is left idle."""
        if (key := (split, stages, tensor)) not in self._arrangements:
            self._arrangements[key] = self._arrange(*key)
        return self._arrangements[key]

    def _arrange(self, split: Split, stages: int, tensor: int) -> Axes | None:
        shape = (stages, split.teams, split.rows, split.ring, split.ulysses, tensor)
        ranks = torch.arange(math.prod(shape)).view(shape)
        team, rows, ring, ulysses, abreast, deciders = (
            self._along(ranks, *dims) for dims in ((2, 3, 4), (2,), (3,), (4,), (1, 2), (2, 3, 4, 5))
        )
        if self.world.rank >= ranks.numel():
            return None
        stage, number, *others = (ranks == self.world.rank).nonzero()[0].tolist()
        return Axes(team, number, rows, ring, ulysses, abreast, deciders, leads=not stage and not any(others))

    def neighbours(self, count: int) -> Group:
        """This worker's run of `count`."""
        return self._along(torch.arange(self.world.size).view(-1, count), 1)

    def stage(self, stages: int) -> Stage | None:
        """This worker's, if there are several."""
        if stages == 1:
            return None
        ranks = torch.arange(self.world.size).view(stages, -1)
        # Groups of their own, so that what is sent on never queues behind what is awaited.
        pairs = [self._join(ranks[[at, (at + 1) % stages]].T, f"stage {at}") for at in range(stages)]
        number = self.world.rank // ranks.shape[1]
        return Stage(number, stages, *(Group(pairs[at], self.meter, self._through_host) for at in (number - 1, number)))

    def sharding(self, shards: int, tensor: int = 1) -> Callable[[int], ShardedBuffer]:
        """Makes buffers that are spread over each run of `shards` workers with the same weights.

        This is a second view of the same workers. It has groups of its own, so that attention never queues behind
        the next block's weights.
        """
        if (shards, tensor) not in self._shardings:
            ranks = torch.arange(self.world.size).view(-1, shards, tensor)
            groups = [self._join(ranks.movedim(dim, -1).flatten(0, 1), "weights") for dim in (0, 1)]
            self._shardings[shards, tensor] = DeviceMesh.from_group(
                [group for group in groups if group],
                self._device.type,
                ranks[..., self.world.rank % tensor],
                mesh_dim_names=("replicate", "shard"),
            )
        return functools.partial(
            ShardedBuffer, mesh=self._shardings[shards, tensor], device=self._device, meter=self.meter
        )

    def _along(self, ranks: torch.Tensor, *dims: int) -> Group:
        size = math.prod(ranks.shape[dim] for dim in dims)
        if size == self.world.size:
            return self.world
        members = ranks.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, size)
        return Group(self._join(members, "activations") if size > 1 else None, self.meter, self._through_host)

    def _join(self, members: torch.Tensor, purpose: str) -> dist.ProcessGroup | None:
        """Each row of `members` is a group. Returns this worker's, if it has one."""
        key = f"{purpose} {members.tolist()}"
        if key not in self._groups:
            # If only some ranks get through this, the pool is unusable.
            self.meter.exchanges += 1
            with self.meter.waiting():
                self._groups[key] = dist.new_subgroups_by_enumeration(members.tolist(), _NEVER)[0]
        return self._groups[key]
