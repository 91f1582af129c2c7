"""The run cache: outputs that depend only on the prompt or the size are computed once a run, not at every step."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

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


class RunCache:
    """Wraps `forward` and not `__call__`, so that the hooks that gather weights run on every worker, even on a hit."""

    def __init__(self, family: Family, model: nn.Module) -> None:
        self._key: Hashable = None
        self._chunk: int | None = None
        self._budget = 0
        self.clear()
        for pattern, stream in family.run_cache.items():
            for name, module in modules_like(model, pattern).items():
                wrapped = functools.partial(self._cached_forward, name, stream in family.split, module, module.forward)
                module.forward = wrapped  # type: ignore[method-assign]

    def clear(self) -> None:
        self._kept: dict[Hashable, Tensor] = {}
        self._spent = 0

    def begin(self, key: Hashable, chunk: int | None, budget: int) -> None:
        """`key` stands for the pass's conditions and layout. Once `budget` bytes are spent, nothing more is kept."""
        self._key, self._chunk, self._budget = key, chunk, budget

    def _cached_forward(
        self, name: str, is_split: bool, module: nn.Module, forward: Callable[..., Tensor], x: Any
    ) -> Tensor:
        key = name, self._key, self._chunk if is_split else None
        if self._budget and key in self._kept:
            # A copy, because the caller may change it.
            return self._kept[key].clone()
        out = forward(x)
        # Counted at the layer's full width, so that its tensor-parallel workers all decide alike.
        cost = out.nbytes // out.shape[-1] * getattr(module, "out_features", out.shape[-1])
        if self._spent + cost <= self._budget:
            self._kept[key], self._spent = out.clone(), self._spent + cost
        return out
