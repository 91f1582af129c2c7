"""What an engine needs of its worker for a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..parallel.mesh import Mesh, ParallelGroups
from ..parallel.pipeline import Stage
from ..sharded_tensor.attention import ShardedAttention
from ..sharded_tensor.partition import Axis

if TYPE_CHECKING:
    from ..accel.compiler import Compiler


@dataclass(frozen=True, eq=False)
class EngineContext:
    """Calls of a run that are set up alike get the same object."""

    device: torch.device
    mesh: Mesh
    groups: ParallelGroups
    rows: Axis
    sequence: Axis
    features: Axis
    attention: ShardedAttention
    # Takes the activity, and how many checkpoints to expect. A cancel stops the call here.
    checkpoint: Callable[[str, int], None]
    # A function, so that the compiler is imported only if it is used.
    compiler: Callable[[], "Compiler"]
    # How many blocks each stage has.
    stage_blocks: Sequence[int]
    stage: Stage | None
    # Takes a chunk and the number of chunks, and gives the same with only that chunk's tokens or rows.
    for_chunk: Callable[[int, int], "EngineContext"]

    @property
    def has_idle_peers(self) -> bool:
        return self.groups.busy < self.mesh.world.size

    def agree(self, value: int) -> bool:
        """Whether all the job's workers give the same number. The host waits for the answer."""
        group = self.groups.job_and_tensor
        return group.size == 1 or len({*group.all_gather(torch.tensor(int(value), device=self.device)).tolist()}) == 1
