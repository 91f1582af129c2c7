"""The exchanges `hidden` and `recompute`: two workers swap an attention's input, and not its queries, keys and values.

In units of one worker's hidden state, Ulysses and ring each send 2. Under `hidden` each worker projects all the tokens
for its own heads, which sends 1.5. Under `recompute` each computes all the keys and values, which sends 1.
The first block of a list shows which layers those are. A wrong guess would cost time, and never change a result.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..planning.config import FROM_HIDDEN_STATE
from .dispatcher import DISPATCHER, Role, one_step
from .partition import Axis, Level, Partition, Sharding
from .tensor import Memory, ShardedTensor, dense, local_part, sharding_of

# Takes a layer and a plain input.
CallLayer = Callable[[Any, Tensor], Tensor]


class _Called(NamedTuple):
    # The layer's list of blocks, and its name in its block.
    name: Hashable
    features: int
    rows: int
    input: int


class Projections:
    """Those of one model, for as long as its tokens are shared out alike."""

    def __init__(self, axis: Axis, exchange: str) -> None:
        self._axis, self._exchange = axis, exchange if axis.group.size == 2 else "qkv"
        self._called: list[_Called] = []
        # For each self-attention that has been seen, by its last layer: the exchanges that suit it.
        self._suits: dict[Hashable, Sequence[str]] = {}
        # The layers that get all the tokens. Under `hidden`, each with the partition of its outputs.
        self._layers: dict[Hashable, Partition | None] = {}
        self._latest: tuple[ShardedTensor, int, Tensor] | None = None
        # How the inputs were shared out, by their number of tokens.
        self._tokens: dict[int, Partition] = {}

    @property
    def exchanges(self) -> list[str]:
        """Those that suit all the self-attentions."""
        return [each for each in FROM_HIDDEN_STATE if self._suits and all(each in s for s in self._suits.values())]

    @property
    def version(self) -> int:
        """Differs once a block would be run in another way."""
        return len(self._layers)

    def begin_block(self) -> None:
        self._called, self._latest = [], None

    def note_attention(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """They are `[batch, heads, tokens, dim]`."""
        called, layers, left = self._called, list[_Called](), q.numel() + k.numel() + v.numel()
        self.begin_block()
        if not called or q.shape[2] != k.shape[2] or called[-1].name in self._suits:
            return
        while called and left > 0:
            layers.insert(0, called.pop())
            left -= layers[0].rows * layers[0].features
        heads, dim = Partition.shared_out(self._axis, k.shape[1]), k.shape[3]
        keys = np.repeat(heads.owners, dim)
        queries = np.repeat(heads.owners, dim * (q.shape[1] // k.shape[1]))
        fused = np.concatenate([queries, keys, keys])
        owners = {len(each): each for each in (np.tile(keys, 2), keys, queries, fused)}
        suits: list[str] = []
        # Of an input's layers, the queries' is taken to be the first.
        firsts = {each.input: each for each in reversed(layers)}.values()
        if not left and all(each.features in owners for each in layers):
            suits += ["hidden"] * (k.shape[1] > 1)
            suits += ["recompute"] * all(each.features == len(queries) for each in firsts)
        self._suits[layers[-1].name] = suits
        if self._exchange == "hidden" in suits and all(heads.counts):
            self._layers |= {each.name: Partition.of(self._axis, owners[each.features]) for each in layers}
        elif self._exchange == "recompute" in suits:
            self._layers |= {each.name: None for each in layers if each not in firsts}

    def linear(self, name: Hashable, call: CallLayer, layer: Any, x: Tensor) -> Tensor | None:
        """The layer's result, if it is to be given all the tokens."""
        self._called.append(_Called(name, layer.out_features, x.numel() // x.shape[-1], id(x)))
        if name not in self._layers or type(x) is not ShardedTensor:
            return None
        project = functools.partial(self._project, call, layer, self._layers[name], x)
        return _for_own_rows(project, x, layer.out_features)

    def _project(
        self, call: CallLayer, layer: Any, heads: Partition | None, given: ShardedTensor, x: Tensor
    ) -> Tensor | None:
        if not (tokens := sharding_of(x)) or tokens.partition.axis is not self._axis or tokens.dim == x.ndim - 1:
            return None
        if not (self._latest and self._latest[0] is given and self._latest[1] == given.memory.writes):
            with _uncounted():
                self._latest = given, given.memory.writes, local_part(x, None, "linear")
        self._tokens[x.shape[tokens.dim]], x = tokens.partition, self._latest[2]
        if heads is None:
            return one_step(Role.LAYER, call, layer, x)
        own = one_step(Role.LAYER, functools.partial(_some_outputs, call, heads), layer, x)
        geometry = dense((*x.shape[:-1], layer.out_features), own.dtype)
        return ShardedTensor(own, Sharding(x.ndim - 1, heads), geometry, Memory())

    def by_token(self, x: Tensor) -> Tensor:
        """The input of a layer. An attention's result, of which each worker has some heads, goes back to its tokens."""
        if self._exchange != "hidden" or not self._layers:
            return x

        def exchanged(x: Tensor) -> Tensor | None:
            held = sharding_of(x)
            if not (held and held.partition.axis is self._axis and held.dim == x.ndim - 1 and x.ndim > 1):
                return None
            dim = max(range(x.ndim - 1), key=x.shape.__getitem__)
            tokens = Sharding(dim, self._tokens.get(x.shape[dim]) or Partition.shared_out(self._axis, x.shape[dim]))
            return ShardedTensor(local_part(x, tokens, "linear"), tokens, dense(x.shape, x.dtype), Memory(Memory()))

        found = _for_own_rows(exchanged, x, x.shape[-1])
        return x if found is None else found


def _for_own_rows(function: Callable[[Tensor], Tensor | None], x: Tensor, features: int) -> Tensor | None:
    rows = sharding_of(x)
    if not rows or rows.partition.axis.level is not Level.ROWS or rows.dim:
        return function(x)
    out = function(local_part(x, rows, "linear"))
    return None if out is None else ShardedTensor(out, rows, dense((*x.shape[:-1], features), out.dtype), Memory())


@contextmanager
def _uncounted() -> Iterator[None]:
    """This gather is the exchange, and no fault of the model's."""
    count, DISPATCHER.on_gather = DISPATCHER.on_gather, lambda name, size: None
    try:
        yield
    finally:
        DISPATCHER.on_gather = count


class _WithSomeRows(TorchFunctionMode):
    """The host's layer still casts its weight and adds its LoRAs. Only the product is cut."""

    def __init__(self, outputs: Partition) -> None:
        super().__init__()
        self._outputs = outputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = all(type(each) in (Tensor, torch.nn.Parameter, type(None)) for each in args)
        if func is not F.linear or kwargs or not is_plain or len(args[1]) != len(self._outputs.owners):
            return func(*args, **kwargs or {})
        weights: list[Any] = [each if each is None else self._outputs.cut(each, 0) for each in args[1:]]
        return func(args[0], *weights)


def _some_outputs(call: CallLayer, outputs: Partition, layer: Any, x: Tensor) -> Tensor:
    """A quantised kernel computes them all."""
    with _WithSomeRows(outputs):
        # A layer may shape a result of more dims by its whole weight.
        out = call(layer, x.reshape(-1, x.shape[-1]))
    out = outputs.cut(out, 1).contiguous() if out.shape[1] == len(outputs.owners) else out
    return out.unflatten(0, x.shape[:-1])
