"""The exchanges `hidden` and `recompute`: two workers swap an attention's input, and not its queries, keys and values.

In units of one worker's hidden state, Ulysses and ring each send 2. Under `hidden` each worker projects all the tokens
for its own heads, which sends 1.5. Under `recompute` each computes all the keys and values, which sends 1.
The first block of a list shows which layers those are. A wrong guess would cost time, and never change a result.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..planning.config import FROM_HIDDEN_STATE
from .dispatcher import DISPATCHER, Role, one_step
from .own_heads import CallLayer, ProductWatch, project_own_heads
from .partition import Axis, Level, Partition, Sharding
from .swap import Swap
from .tape import Tape
from .tensor import Memory, ShardedTensor, dense, local_part, sharding_of


class _Called(NamedTuple):
    # The layer's list of blocks, and its name in its block.
    name: Hashable
    features: int
    rows: int
    input: int


class _Seen(NamedTuple):
    """A self-attention."""

    exchanges: Sequence[str]
    # Whether one layer makes its queries and its keys, and whether its tokens come from several inputs.
    is_fused: bool
    is_joint: bool
    # Whether its values can be computed before its queries.
    is_separable: bool


class Projections:
    """Those of one model, for as long as its tokens are shared out alike."""

    def __init__(self, axis: Axis, exchange: str) -> None:
        self._axis, self._exchange = axis, exchange if axis.group.size == 2 else "qkv"
        self._called: list[_Called] = []
        # The layers that the earlier blocks have called, and this one.
        self._known, self._new = set[Hashable](), set[Hashable]()
        # Those that were seen to call another kernel than torch's own.
        self._uncut: set[Hashable] = set()
        # By each one's last layer.
        self._seen: dict[Hashable, _Seen] = {}
        # The layers whose input is swapped. Under `hidden`, each with the partition of its outputs.
        self._layers: dict[Hashable, Partition | None] = {}
        self._swaps: dict[Sharding, Swap] = {}
        # The input that the latest of those layers had, its count of writes at the time, and its swap.
        self._latest: tuple[ShardedTensor, int, Swap | None] | None = None
        # How the inputs were shared out, by their number of tokens.
        self._tokens: dict[int, Partition] = {}

    def describe(self, is_replayed: bool) -> dict[str, Any]:
        """Fields of a `ModelShape`."""
        seen = self._seen.values()
        return {
            "swaps": [name for name in FROM_HIDDEN_STATE if seen and all(name in each.exchanges for each in seen)],
            "is_fused": any(each.is_fused for each in seen),
            "is_joint": any(each.is_joint for each in seen),
            "sends_early": is_replayed and all(each.is_separable for each in seen),
        }

    @property
    def version(self) -> int:
        """Differs once a block would be run in another way."""
        return len(self._layers)

    def begin_block(self) -> None:
        self._known |= self._new
        self._called, self._latest, DISPATCHER.tape = [], None, None
        for each in self._swaps.values():
            each.wait_for_all()

    @contextmanager
    def attention(self, q: Tensor, k: Tensor, v: Tensor, is_ordinary: bool) -> Iterator[Partition | None]:
        """The tensors are `[batch, heads, tokens, dim]`. Under `hidden`, yields where the result's tokens belong."""
        called, self._called = self._called, []
        if called and q.shape[2] == k.shape[2] and called[-1].name not in self._seen:
            self._learn(called, q, k, v, is_ordinary)
        if self._is_hidden:
            self._let_go()
        yield self._tokens.get(q.shape[2])
        self._let_go()

    def _let_go(self) -> None:
        if self._latest and (swap := self._latest[2]):
            swap.finish()
        self._latest = DISPATCHER.tape = None

    def _learn(self, called: list[_Called], q: Tensor, k: Tensor, v: Tensor, is_ordinary: bool) -> None:
        layers, left = list[_Called](), q.numel() + k.numel() + v.numel()
        while called and left > 0:
            layers.insert(0, called.pop())
            left -= layers[0].rows * layers[0].features
        heads, dim = Partition.shared_out(self._axis, k.shape[1]), k.shape[3]
        keys = np.repeat(heads.owners, dim)
        queries = np.repeat(heads.owners, dim * (q.shape[1] // k.shape[1]))
        fused = np.concatenate([queries, keys, keys])
        owners = {len(each): each for each in (np.tile(keys, 2), keys, queries, fused)}
        is_fused = any(each.features >= len(fused) for each in layers)
        is_joint, suits = any(each.rows < len(k) * k.shape[2] for each in layers), list[str]()
        can_be_cut = self._uncut.isdisjoint(each.name for each in layers)
        if not left and all(each.features in owners for each in layers):
            is_apart = not is_fused and len({each.input for each in layers}) == 1
            suits += ["hidden"] * (k.shape[1] > 1 and can_be_cut)
            suits += ["recompute"] * (is_ordinary and is_apart and self._can_be_recomputed(k, v))
        self._seen[layers[-1].name] = _Seen(suits, is_fused, is_joint, can_be_cut or not is_fused)
        if self._exchange == "hidden" in suits and all(heads.counts):
            self._layers |= {each.name: Partition.of(self._axis, owners[each.features]) for each in layers}
        elif self._exchange == "recompute" in suits:
            self._layers |= {each.name: None for each in layers}

    def _can_be_recomputed(self, k: Tensor, v: Tensor) -> bool:
        """While the workers share out only rows, nothing speaks against it."""
        k, v, tape = _own_rows(k), _own_rows(v), DISPATCHER.tape
        return self._tokens_of(k) is None or (isinstance(tape, Tape) and tape.entries_for((k, v)) is not None)

    def _tokens_of(self, x: Tensor) -> Sharding | None:
        found = sharding_of(x)
        return found if found and found.partition.axis is self._axis and found.dim < x.ndim - 1 else None

    def linear(self, name: Hashable, call: CallLayer, layer: Any, x: Tensor, by_token: CallLayer) -> Tensor:
        """The layer's result. `call` takes plain tensors, and `by_token` is the usual way with sharded ones."""
        self._called.append(_Called(name, layer.out_features, x.numel() // x.shape[-1], id(x)))
        if name in self._known:
            return self._linear(name, call, layer, x, by_token) if name in self._layers else by_token(layer, x)
        with ProductWatch() as product:
            out = self._linear(name, call, layer, x, by_token)
        self._new.add(name)
        self._uncut |= set() if product.is_plain else {name}
        return out

    def _linear(self, name: Hashable, call: CallLayer, layer: Any, x: Tensor, by_token: CallLayer) -> Tensor:
        own: Any = _own_rows(x)
        if not (tokens := self._tokens_of(own)):
            return by_token(layer, x)
        swap = self._swap_of(tokens) if name in self._layers and all(tokens.partition.counts) else None
        self._start(own, swap)
        if swap and (heads := self._layers[name]):
            self._tokens[own.shape[tokens.dim]] = tokens.partition
            project = functools.partial(project_own_heads, call, heads, swap)
            local = one_step(Role.EXCHANGE, project, layer, local_part(own, tokens, "linear"))
            geometry = dense((*own.shape[:-1], layer.out_features), local.dtype)
            return _with_rows_of(x, ShardedTensor(local, Sharding(own.ndim - 1, heads), geometry, Memory()))
        out = by_token(layer, x)
        if isinstance(tape := DISPATCHER.tape, Tape):
            tape.layer(call, layer, _own_rows(out))
        return out

    def _swap_of(self, tokens: Sharding) -> Swap:
        return self._swaps.get(tokens) or self._swaps.setdefault(tokens, Swap(tokens))

    def _start(self, x: ShardedTensor, swap: Swap | None) -> None:
        """Begin the input's swap and its tape, unless the last layer has had the same input."""
        if self._latest and self._latest[0] is x and self._latest[1:] == (x.memory.writes, swap):
            return
        self._let_go()
        if swap:
            swap.start(local_part(x, swap.tokens, "linear"))
        self._latest, DISPATCHER.tape = (x, x.memory.writes, swap), None if swap and self._is_hidden else Tape(x, swap)

    @property
    def _is_hidden(self) -> bool:
        return self._exchange == "hidden"

    def by_token(self, x: Tensor) -> Tensor:
        """The input of a layer. An attention's result, of which each worker has some heads, goes back to its tokens."""
        if not (self._is_hidden and self._layers):
            return x
        held = sharding_of(own := _own_rows(x))
        if not (held and held.partition.axis is self._axis and held.dim == x.ndim - 1 and x.ndim > 1):
            return x
        dim = max(range(x.ndim - 1), key=own.shape.__getitem__)
        tokens = Sharding(dim, self._tokens.get(own.shape[dim]) or Partition.shared_out(self._axis, own.shape[dim]))
        local = local_part(own, tokens, "linear")
        return _with_rows_of(x, ShardedTensor(local, tokens, dense(own.shape, x.dtype), Memory(Memory())))


def _rows_of(x: Tensor) -> Sharding | None:
    found = sharding_of(x)
    return found if found and found.partition.axis.level is Level.ROWS and not found.dim else None


def _own_rows(x: Tensor) -> Tensor:
    return local_part(x, rows, "linear") if (rows := _rows_of(x)) else x


def _with_rows_of(x: Tensor, own: Tensor) -> Tensor:
    """The inverse of `_own_rows`."""
    rows = _rows_of(x)
    return ShardedTensor(own, rows, dense((len(x), *own.shape[1:]), own.dtype), Memory()) if rows else own
