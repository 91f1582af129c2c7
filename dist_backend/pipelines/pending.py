"""A result that is not computed until it is read.

Many pipelines call their transformer once for the prompt and once for the negative prompt, and CFG parallel needs both
calls at once. So the first returns such a result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_DESCRIBING = (
    Tensor.size,
    Tensor.dim,
    Tensor.__len__,
    *(getattr(Tensor, each).__get__ for each in ("shape", "ndim", "dtype", "device")),
)
_SLICING = (slice, int, type(None), type(...))


class Pending(Tensor):
    """It has its memory already. `compute` fills that in."""

    compute: Callable[[], None]

    @classmethod
    def over(cls, memory: Tensor, compute: Callable[[], None]) -> "Pending":
        self = memory.as_subclass(cls)
        self.compute = compute
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = func is Tensor.__getitem__ and all(isinstance(each, _SLICING) for each in tree_leaves(args[1]))
        if not is_view and func not in _DESCRIBING:
            for each in tree_leaves((args, kwargs)):
                if type(each) is cls:
                    each.compute()
        with torch._C.DisableTorchFunctionSubclass():
            if is_view and type(args[0]) is cls:
                return cls.over(func(*args), args[0].compute)
            args, kwargs = tree_map_only(cls, lambda each: each.as_subclass(Tensor), (args, kwargs or {}))
            return func(*args, **kwargs)
