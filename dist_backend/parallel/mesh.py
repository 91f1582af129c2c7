"""The device mesh, which makes and owns every group of workers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from ..planning.cost import Split
from .gathered import GatheredBuffer
from .group import Group
from .pipeline import Stage
from .stats import CommStats
from .transport.interface import Communicator, Transport
from .transport.process_groups import ProcessGroup


@dataclass(frozen=True)
class ParallelGroups:
    """This worker's groups in one arrangement. The axes, from the outside in: stage, job, rows, ring, Ulysses, tensor.

    The axes that talk the most are innermost, so that they join neighbouring GPUs.
    """

    # The workers that share one job's batch rows and tokens, and that job's number.
    job: Group
    job_index: int
    rows: Group
    ring: Group
    ulysses: Group
    # The job's workers, with those that hold the other tensor-parallel parts of its layers.
    job_and_tensor: Group
    # Whether this worker returns its job's result.
    is_leader: bool
    # The ring and Ulysses together.
    sequence: Group
    tensor: Group
    # How many workers the arrangement has.
    busy: int
    # Whether this worker's call ends with its job's result.
    has_result: bool = True


class Mesh:
    """Arranges the workers in whatever shape a call asks for.

    Every worker must ask for the same things in the same order, because making a group is a collective.
    """

    def __init__(self, transport: Transport | None, device: torch.device, stats: CommStats) -> None:
        """A worker that is alone has no transport."""
        self._transport, self.stats, self._device = transport, stats, device
        self.backend = transport.name if transport else None
        self._shardings: dict[tuple[float, ...], Callable[[int], Any]] = {}
        self._arrangements: dict[tuple[Split, int, int], ParallelGroups | None] = {}
        self._groups: dict[str, Communicator | None] = {}
        self.world = Group(transport.world if transport else None, stats)

    def progress(self) -> bool:
        """As `Transport.progress`."""
        return self._transport is not None and self._transport.progress()

    def arranged(self, split: Split, stages: int = 1, tensor: int = 1) -> ParallelGroups | None:
        """This worker's groups in that arrangement, or None if it is left idle."""
        if (key := (split, stages, tensor)) not in self._arrangements:
            self._arrangements[key] = self._arrange(*key)
        return self._arrangements[key]

    def _arrange(self, split: Split, stages: int, tensor: int) -> ParallelGroups | None:
        shape = (stages, split.jobs, split.rows, split.ring, split.ulysses, tensor)
        ranks = split.first + torch.arange(math.prod(shape)).view(shape)
        job, rows, ring, ulysses, job_and_tensor, sequence, parts = (
            self._along(ranks, *dims) for dims in ((2, 3, 4), (2,), (3,), (4,), (2, 3, 4, 5), (3, 4), (5,))
        )
        if self.world.rank not in ranks:
            return None
        stage, number, *others = (ranks == self.world.rank).nonzero()[0].tolist()
        is_leader = not stage and not any(others)
        groups = rows, ring, ulysses, job_and_tensor
        return ParallelGroups(job, number, *groups, is_leader, sequence, parts, ranks.numel())

    def stage(self, stages: int) -> Stage | None:
        """This worker's pipeline stage, or None if there is only one."""
        if stages == 1:
            return None
        ranks = torch.arange(self.world.size).view(stages, -1)
        # Each pair of stages has its own group, so that a send never queues behind a receive.
        pairs = [self._join(ranks[[at, (at + 1) % stages]].T, f"stage {at}") for at in range(stages)]
        number = self.world.rank // ranks.shape[1]
        return Stage(number, stages, *(Group(pairs[at], self.stats) for at in (number - 1, number)))

    def sharding(self, shards: int, portions: Sequence[float]) -> Callable[[int], Any]:
        """Makes buffers that are spread over each run of `shards` workers, evenly or in every rank's `portions`.

        This is a second view of the same workers. It has groups of its own, so that attention never queues behind
        the next block's weights.
        """
        if (key := (shards, *portions)) not in self._shardings:
            ranks = torch.arange(self.world.size).view(-1, shards)
            replicate, shard = (self._join(each, "weights") for each in (ranks.T, ranks))
            if portions or not isinstance(shard, ProcessGroup):
                own = portions[self.world.rank // shards * shards :][:shards] or [1] * shards
                make: Any = functools.partial(GatheredBuffer, group=cast(Communicator, shard), portions=own)
            else:
                # Only now, because FSDP takes a second to import, and some builds of torch lack it.
                from .fsdp import ShardedBuffer, device_mesh

                make = functools.partial(ShardedBuffer, mesh=device_mesh(replicate, shard, ranks, self._device))
            self._shardings[key] = functools.partial(make, device=self._device, stats=self.stats)
        return self._shardings[key]

    def _along(self, ranks: torch.Tensor, *dims: int) -> Group:
        size = math.prod(ranks.shape[dim] for dim in dims)
        if size == self.world.size:
            return self.world
        members = ranks.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, size)
        return Group(self._join(members, "activations") if size > 1 else None, self.stats)

    def _join(self, members: torch.Tensor, purpose: str) -> Communicator | None:
        """Each row of `members` is a group. Returns this worker's, if it has one."""
        key = f"{purpose} {members.tolist()}"
        if key not in self._groups:
            # If only some ranks get through this, the pool is unusable.
            self.stats.exchanges += 1
            assert self._transport is not None
            split = functools.partial(self._transport.split, members.tolist(), purpose == "weights")
            self._groups[key] = self.stats.wait(split)
        return self._groups[key]
