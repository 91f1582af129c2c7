"""The memory that the lossy methods keep from one step to the next, for which the weights have to leave room."""

from collections.abc import Hashable

from .approximations import Approximations
from .cost import ModelShape, Work
from .plan import Plan


def kept_tensors(plan: Plan, approximations: Approximations | None, blocks: int) -> float:
    """About how many tensors of the model's width a conditioning keeps for each of a worker's tokens, at most."""
    settings = approximations or Approximations()
    cached = 3 * (settings.first_block is not None) + 2 * blocks * bool(settings.broadcast or settings.window)
    # A worker has the stale keys and values of the other workers' tokens too.
    return cached + plan.has_stale_keys * 2 * blocks / plan.stages * plan.ring * plan.ulysses


class KeptMemory:
    """Until a run's calls have been traced, it is taken to keep what the last run did, if that was like it."""

    def __init__(self) -> None:
        # By conditioning.
        self._bytes: dict[str, int] = {}
        self._case: Hashable = None
        self._earlier: dict[Hashable, int] = {}

    def note(self, conditioning: str, tensors: float, batch: int, shape: ModelShape, work: Work) -> None:
        """The `work` may have had another batch."""
        tokens = batch * max(work.lengths.values(), default=0)
        self._bytes[conditioning] = int(tensors * tokens * shape.width * shape.itemsize)

    def expected(self, case: Hashable) -> int:
        """The bytes of all the conditionings, as if on one device. `case` is equal for runs that keep as much."""
        self._case = case
        return max(sum(self._bytes.values()), self._earlier.get(case, 0))

    def end_run(self) -> None:
        self._earlier, self._bytes = {self._case: sum(self._bytes.values())}, {}
