"""Leaving tensors out of each step's search for changes until some code uses them. A patch may hold thousands."""

import gc
from collections.abc import Callable
from typing import Any

from torch import Tensor

# By a tensor's `id`: what to call at its first use.
_ON_USE: dict[int, Callable[[], None]] = {}


class _Unused(Tensor):
    """The class of a plain tensor until anything at all is done with it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        _note_uses((args, kwargs))
        return func(*args, **kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        note_use(self)
        setattr(self, name, value)


def call_at_first_use(tensor: Tensor, callback: Callable[[], None]) -> None:
    """It must be the only way to its memory."""
    _ON_USE[id(tensor)], tensor.__class__ = callback, _Unused


def note_use(value: Any) -> None:
    if type(value) is _Unused:
        object.__setattr__(value, "__class__", Tensor)
        _ON_USE.pop(id(value))()


def _note_uses(value: Any) -> None:
    note_use(value)
    for each in gc.get_referents(value) if isinstance(value, list | tuple | dict | slice) else ():
        _note_uses(each)
