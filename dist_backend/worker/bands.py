"""A host's own VAE, split among the workers: a picture becomes sharded by rows as it enters the encoder or decoder."""

import functools
import math
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor, nn

from ..sharded_tensor.partition import Partition, Sharding
from ..sharded_tensor.rules import whole
from ..sharded_tensor.tensor import Memory, ShardedTensor, shard
from .engine_context import EngineContext
from .split_model import HOOK


class Bands:
    def __init__(self) -> None:
        self._model: nn.Module | None = None
        # Inside a half: who has each of the smallest bands that stay whole at every scale.
        self._cells: Partition | None = None

    def begin_call(self, model: nn.Module, context: EngineContext, band_rows: int) -> None:
        self._context, self._band_rows, self._cells = context, band_rows, None
        if model is not self._model:
            self._model = model
            for each in model.modules():
                if isinstance(each, nn.Conv2d | nn.Conv3d):
                    vars(each)[HOOK] = functools.partial(self._convolution, each, each not in model.children())
            for each in model.children():
                if each._modules:
                    vars(each)[HOOK] = functools.partial(self._half, each)

    def _half(self, half: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Its result is made whole, since the VAE's own tiling may go on to blend single rows."""
        if not self._begins_bands(x := next(iter(args), None)):
            return half._call_impl(*args, **kwargs)
        try:
            # Its own band, as it would have its own tensor: some write to their input.
            result = half._call_impl(self._banded(x).clone(), *args[1:], **kwargs)
        finally:
            self._cells = None
        return type(result)(map(_whole, result)) if type(result) in (list, tuple) else _whole(result)

    def _begins_bands(self, x: Any) -> TypeGuard[Tensor]:
        axis = self._context.sequence
        if axis.group.size == 1 or self._cells or not _is_picture(x):
            return False
        self._cells = Partition.shared_out(axis, x.shape[-2] // math.gcd(x.shape[-2], self._band_rows))
        return True

    def _convolution(self, layer: nn.Module, is_of_a_half: bool, /, *args: Any, **kwargs: Any) -> Any:
        self._context.checkpoint("in the VAE", 0)
        x = next(iter(args), None)
        if is_of_a_half:
            # A VAE may call its decoder's layers itself. The bands then last to the end of the call.
            self._begins_bands(x)
        # It is whole then, or if an operation with no rule has gathered it.
        if self._cells and _is_picture(x) and x.shape[-2] % len(self._cells.owners) == 0:
            args = self._banded(x), *args[1:]
        return layer._call_impl(*args, **kwargs)

    def _banded(self, x: Tensor) -> Tensor:
        assert self._cells is not None
        owners = np.repeat(self._cells.owners, x.shape[-2] // len(self._cells.owners))
        return shard(x, Sharding(x.ndim - 2, Partition.of(self._cells.axis, owners)), Memory(Memory()))


def _is_picture(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.ndim > 3 and value.numel() > 0


def _whole(value: Any) -> Any:
    return whole(value) if type(value) is ShardedTensor else value
