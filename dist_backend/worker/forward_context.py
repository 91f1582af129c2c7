"""What the hooks need to know during one pass through the model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..accel.fast_attention import WindowAttention
from ..accel.step_cache import AttentionCache, FirstBlockCache
from ..attention.kernels import Kernel
from ..models.families.record import AttentionStreams
from ..parallel.layout import Layout
from ..parallel.pipeline import PassShapes, StageLink, StaleKeys
from ..parallel.sequence import SequenceParallelAttention
from ..planning.approximations import Approximations
from .block_edits import Nag

# (block, args, kwargs) -> its output
RunBlock = Callable[[nn.Module, Any, Any], Any]


@dataclass
class ConditioningState:
    """What the forwards of one conditioning, such as the negative prompt, keep from step to step."""

    # The pool gives a conditioning a new epoch when its layout changes, which makes this state useless.
    epoch: int = 0
    stale: StaleKeys = field(default_factory=StaleKeys)
    # By PipeFusion's chunk.
    shapes: defaultdict[int, PassShapes] = field(default_factory=lambda: defaultdict(PassShapes))
    first_block: FirstBlockCache = field(default_factory=FirstBlockCache)
    broadcast: AttentionCache = field(default_factory=AttentionCache)
    windows: WindowAttention = field(default_factory=WindowAttention)


@dataclass
class ForwardContext:
    layout: Layout
    attention: SequenceParallelAttention
    kernels: Mapping[AttentionStreams, Kernel]
    approximations: Approximations
    state: ConditioningState
    # (activity, whether the block is this stage's) -> whether its result is still wanted.
    checkpoint: Callable[[str, bool], bool]
    run_block: RunBlock
    stage_link: StageLink | None
    # The output's stream. The first-block cache watches its change, and a ControlNet's residuals are added to it.
    stream: str
    # By the blocks' names.
    skipped: Collection[str]
    residuals: Mapping[str, Tensor]
    nag: Nag | None
    # Another job may need this worker's shards of the blocks that the cache skips.
    fetches_cached_blocks: bool
    is_traced: bool
    # The rest is filled in during the pass. `measured` has the sums of `WindowAttention.measure`, by layer.
    uses_cached_blocks: bool = False
    has_begun_windows: bool = False
    measured: dict[int, Tensor] = field(default_factory=dict)
