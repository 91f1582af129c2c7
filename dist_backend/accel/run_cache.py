"""The run cache: outputs that depend only on the prompt or the size are computed once a run, not at every step."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..models.families.record import PER_STEP_INPUTS, Family, modules_like
from ..protocol.codec import map_leaves


def conditioning_key(inputs: Mapping[str, Any]) -> str:
    """A key for the conditioning in `inputs`. Of the inputs that change at every step, only the shapes count."""

    def size(value: Any) -> Any:
        return value.shape if isinstance(value, Tensor) else value

    def digest(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        data = value.new_empty(value.numel()).copy_(value.flatten()).view(torch.uint8)
        return value.shape, value.dtype, hashlib.blake2b(data.numpy().data).hexdigest()

    parts = {name: map_leaves(size if name in PER_STEP_INPUTS else digest, value) for name, value in inputs.items()}
    return repr(parts)


class _Entry(NamedTuple):
    tokens: Hashable
    output: Tensor
    cost: int


class RunCache:
    """Wraps `forward` and not `__call__`, so that the hooks that gather weights run on every worker, even on a hit."""

    def __init__(self, family: Family, model: nn.Module) -> None:
        self._key: Hashable = None
        self._tokens: Hashable = None
        self._chunk: int | None = None
        self._budget = 0
        self.clear()
        for pattern, stream in family.run_cache.items():
            for name, module in modules_like(model, pattern).items():
                wrapped = functools.partial(self._cached_forward, name, stream in family.split, module, module.forward)
                module.forward = wrapped  # type: ignore[method-assign]

    def clear(self) -> None:
        self._kept: dict[Hashable, _Entry] = {}
        self._spent = 0

    def begin(self, key: Hashable, tokens: Hashable, chunk: int | None, budget: int) -> None:
        """`key` stands for the pass's conditions and batch rows, and `tokens` for its shares of the split streams.

        Those shares change as the workers' speeds do. Once `budget` bytes are spent, nothing more is kept.
        """
        self._key, self._tokens, self._chunk, self._budget = key, tokens, chunk, budget

    def _cached_forward(
        self, name: str, is_split: bool, module: nn.Module, forward: Callable[..., Tensor], x: Any
    ) -> Tensor:
        chunk, tokens = (self._chunk, self._tokens) if is_split else (None, None)
        key = name, self._key, chunk
        if self._budget and key in self._kept:
            if self._kept[key].tokens == tokens:
                # A copy, because the caller may change it.
                return self._kept[key].output.clone()
            self._spent -= self._kept.pop(key).cost
        out = forward(x)
        # Counted at the layer's full width, so that its tensor-parallel workers all decide alike.
        cost = out.nbytes // out.shape[-1] * getattr(module, "out_features", out.shape[-1])
        if self._spent + cost <= self._budget:
            self._kept[key], self._spent = _Entry(tokens, out.clone(), cost), self._spent + cost
        return out
