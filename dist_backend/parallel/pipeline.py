"""PipeFusion: which blocks a stage has, what it sends to the next, and its cache of stale keys and values."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..errors import InputError
from ..utils.shares import end_to_end, scatter, shares
from .group import Group, Transfer


def stage_blocks(blocks: int, stages: int, counts: Sequence[int], model: str) -> list[range]:
    if stages > blocks:
        raise InputError(
            f"pipefusion_parallel_degree is {stages}, but {model} has only {blocks} block(s). "
            f"Set it to {blocks} or less."
        )
    even = shares(blocks, stages)
    if counts and sum(counts) != blocks:
        raise InputError(
            f"attn_layer_num_for_pp adds up to {sum(counts)} blocks, but {model} has {blocks}. "
            f"Set it to {','.join(map(str, even))}, or leave it empty."
        )
    return end_to_end(counts or even)


class StaleKeys:
    """For one conditioning, the latest keys and values of every token, at each attention of this stage in turn."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}
        self._next = 0

    def rewind(self) -> None:
        self._next = 0

    def refresh(self, k: Tensor, v: Tensor, positions: Sequence[range] | None) -> tuple[Tensor, Tensor]:
        """Write `k` and `v` into the cache at `positions`, and return every token's. With None, they are all of it."""
        self._next += 1
        if positions is None:
            # They may be views of a fused layer's whole output.
            self._kept[self._next] = k.clone(), v.clone()
            return k, v
        keys, values = self._kept[self._next]
        return scatter(keys, 1, positions, k), scatter(values, 1, positions, v)


@dataclass(frozen=True)
class Stage:
    number: int
    count: int
    # Groups of two, with this worker's counterpart in the stage before and the one after. The first follows the last.
    before: Group
    after: Group

    @property
    def is_last(self) -> bool:
        return self.number == self.count - 1


@dataclass
class PassShapes:
    """What a chunk's last pass received and sent between this stage's blocks, as tensors that take no memory."""

    received: list[Tensor] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)


class StageLink:
    """One request's traffic between stages.

    Nothing travels until its receiver asks for it. So a stage asks for the next chunk before it computes this one.
    """

    def __init__(self, stage: Stage, ahead: int) -> None:
        """Up to `ahead` sends may be unfinished before this stage waits for the next one."""
        self.stage, self._ahead = stage, ahead
        self._sent: deque[list[Transfer]] = deque()
        self._awaited: deque[list[Transfer]] = deque()
        self._arriving: Callable[[], list[Tensor]] | None = None
        # What the next stage has already asked for.
        self._owed: list[Tensor] = []
        self.begin(None, None)

    def begin(self, current: PassShapes | None, following: PassShapes | None) -> None:
        """Start a pass. The following one must not need this one's result."""
        self._current, self._following = current or PassShapes(), following or PassShapes()

    def send_activations(self, tensors: Sequence[Tensor]) -> None:
        self.send(tensors)
        self._current.sent, self._owed = _shapes_of(tensors), self._following.sent

    def receive_activations(self, like: Sequence[Tensor]) -> list[Tensor]:
        arrive, following = self._arriving or self.expect(like), self._following.received
        self._current.received, self._arriving = _shapes_of(like), self.expect(following) if following else None
        return arrive()

    def send(self, tensors: Sequence[Tensor]) -> None:
        link = self.stage.after
        started = [link.exchange(each.reshape(-1), link.only(link.rank + 1, each.numel()), [0, 0]) for each in tensors]
        self._sent.append(started)
        if len(self._sent) > self._ahead:
            _wait(self._sent.popleft())

    def expect(self, like: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start receiving tensors like these. Call the results in the order that they were expected."""
        link, shapes = self.stage.before, [each.shape for each in like]
        started = [link.exchange(each.new_empty(0), [0, 0], link.only(link.rank + 1, each.numel())) for each in like]
        self._awaited.append(started)
        return lambda: [flat.view(shape) for flat, shape in zip(_wait(self._awaited.popleft()), shapes, strict=True)]

    def finish(self) -> None:
        # After a cancel: a receive cannot be taken back.
        if self._owed:
            self.send(self._owed)
        for transfers in (*self._sent, *self._awaited):
            _wait(transfers)


def _shapes_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.new_zeros(()).expand(each.shape) for each in tensors]


def _wait(transfers: list[Transfer]) -> list[Tensor]:
    return [transfer.wait() for transfer in transfers]
