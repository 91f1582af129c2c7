"""Self-attention on two workers that swap its input, the hidden state, and not its queries, keys and values.

In units of one worker's hidden state, Ulysses and ring each send 2. `by_heads` sends 1.5, and `by_tokens` sends 1.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.kernels import Kernel, merge
from ..models.families.record import Project
from ..utils.shares import end_to_end, shares
from .group import Group
from .projections import Projections, own_heads_of
from .ring import pass_on

# The hidden state travels in chunks, and each is projected while the next travels. Nothing overlaps the work on the
# last, so it is the smallest.
_CHUNKS = (9, 4, 2)
# With fewer tokens, smaller products would lose more than the overlap gains.
_FEWEST_TO_CHUNK = 1024


@dataclass(frozen=True)
class HiddenStateExchange:
    """One attention. Its tokens are in one tensor, or in one for each stream."""

    group: Group
    kernel: Kernel
    projections: Projections
    project: Project
    tokens: Sequence[Tensor]
    rope: Tensor | None
    # How many tokens each of the other worker's tensors has.
    their_counts: Sequence[int]
    # Waits for the other worker's rope table.
    their_rope: Callable[[], Tensor | None]

    def by_heads(self, counts: Sequence[int]) -> Tensor:
        """Each rank projects and attends all the tokens for its `counts` of the heads, and returns the other's."""
        group, arriving = self.group, self._swap()
        own = sum(each.shape[1] for each in self.tokens)
        whole: dict[str, Tensor] = {}
        with self.projections.cut_to(end_to_end(counts)[group.rank], self.tokens[0].dtype) as norms:
            at = 0
            for tokens, rope in self._own_and(arriving):
                for part in "vkq":
                    heads = self.project(part, tokens, own_heads_of(rope, counts, group.rank))
                    if part not in whole:
                        whole[part] = heads.new_empty(len(heads), own + sum(self.their_counts), *heads.shape[2:])
                    whole[part].narrow(1, at, heads.shape[1]).copy_(heads)
                at += heads.shape[1]
        del tokens, heads
        if norms:
            # Each rank has its own tokens first.
            theirs = pass_on(group, torch.cat([each.squares() for each in norms.values()], dim=2), at)()
            for (part, norm), squares in zip(norms.items(), theirs.roll(own, 1).unbind(2), strict=True):
                whole[part].mul_(norm.correction(squares)[..., None, None])
        q, k, v = (whole.pop(part) for part in "qkv")
        # The other's queries come first, so that their results travel while this worker attends to its own.
        width = q.shape[2] // counts[group.rank] * counts[1 - group.rank]
        returning = [
            pass_on(group, self.kernel(queries, k, v)[0], count, width)
            for queries, count in zip(
                q[:, own:].tensor_split(self._returns, 1), shares(own, self._returns), strict=True
            )
        ]
        mine = self.kernel(q[:, :own], k, v)[0]
        del q, k, v
        parts = mine, torch.cat([arrive() for arrive in returning], dim=1)
        return torch.cat(parts[::-1] if group.rank else parts, dim=2)

    def by_tokens(self) -> Tensor:
        """Each rank keeps its queries, and computes the other's keys and values too. Nothing has to return."""
        pieces = self._own_and(self._swap())
        with self.projections.cut_to(None, self.tokens[0].dtype):
            q, total = self.project("q", self.tokens, self.rope), None
            for tokens, rope in pieces:
                partial = self.kernel(q, *(self.project(part, tokens, rope) for part in "kv"))
                total = partial if total is None else merge(total, partial)
        assert total is not None
        return total[0].to(q.dtype)

    @property
    def _is_chunked(self) -> bool:
        return min(self.tokens[-1].shape[1], self.their_counts[-1]) >= _FEWEST_TO_CHUNK

    @property
    def _returns(self) -> int:
        return 1 + self._is_chunked

    def _swap(self) -> deque[list[Callable[[], Tensor]]]:
        """Start every chunk on its way. The first has all the streams, and the others more of the last stream."""
        *short, long = self.tokens
        weights = _CHUNKS if self._is_chunked else 1
        first = [pass_on(self.group, each, count) for each, count in zip(short, self.their_counts, strict=False)]
        chunks = zip(long.split(shares(long.shape[1], weights), 1), shares(self.their_counts[-1], weights), strict=True)
        arriving = deque([pass_on(self.group, each, count)] for each, count in chunks)
        arriving[0][:0] = first
        return arriving

    def _own_and(self, arriving: deque[list[Callable[[], Tensor]]]) -> Iterator[tuple[Sequence[Tensor], Tensor | None]]:
        yield self.tokens, self.rope
        rope, at = self.their_rope(), 0
        while arriving:
            tokens = [arrive() for arrive in arriving.popleft()]
            count = sum(each.shape[1] for each in tokens)
            yield tokens, rope if rope is None else rope.narrow(1, at, count)
            at += count


class RopeTables:
    """The other worker's rope tables. They are the same at every step, so each travels once for a conditioning.

    Both workers make the same calls in the same order, and so agree on what is kept.
    """

    _MOST_CONDITIONINGS = _MOST_TABLES = 4

    def __init__(self, group: Group) -> None:
        self._group = group
        self._kept: dict[str, dict[int, Tensor]] = {}
        self.begin(None)

    def begin(self, conditioning: str | None) -> None:
        """Start a pass. Its tables are numbered in the order in which they are first used."""
        self._own: list[Tensor] = []
        self._theirs = {} if conditioning is None else self._kept.pop(conditioning, {})
        if conditioning is not None:
            self._kept = dict([*self._kept.items(), (conditioning, self._theirs)][-self._MOST_CONDITIONINGS :])

    def fetch(self, table: Tensor | None, their_count: int) -> Callable[[], Tensor | None]:
        if table is None:
            return lambda: None
        number = next((at for at, each in enumerate(self._own) if each is table), len(self._own))
        if number >= self._MOST_TABLES:
            return pass_on(self._group, table, their_count)
        self._own[number : number + 1], theirs = [table], self._theirs
        if number in theirs:
            return lambda: theirs[number]
        arrive = pass_on(self._group, table, their_count)
        return lambda: theirs.setdefault(number, arrive())
