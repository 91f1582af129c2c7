"""Hearing of each use of a model's weights before it happens, by changing their class for a time."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .fingerprints import is_shell

# Takes a weight or a view of one, the name of the function, and whether that writes to it. Returns the tensor to use.
OnUse = Callable[[Tensor, str, bool], Tensor]
# Whoever has what these return can write at any time.
_EXPOSING = ("numpy", "__array__")
_NOT_IN_PLACE = ("__index__", "__int__", "__invert__", "__iter__")
# The guards that are in place, by the `id` of each tensor.
_GUARDS: dict[int, "WeightGuard"] = {}
_PAUSES: list[None] = []


class WeightGuard:
    def __init__(self, weights: Iterable[Tensor], on_use: OnUse) -> None:
        # By `id`, since tensors do not compare as other objects do. Views are added as they are made.
        self._tensors = weakref.WeakValueDictionary({id(each): each for each in weights})
        self.on_use, self._placed = on_use, set[int]()
        self.is_in_place = False

    def place(self, is_in_place: bool) -> None:
        self.is_in_place = is_in_place
        for key in self._placed:
            if _GUARDS.get(key) is self:
                del _GUARDS[key]
                if isinstance(tensor := self._tensors.get(key), _Guarded):
                    tensor.__class__ = unguarded_type(tensor)
        self._placed = set()
        for tensor in list(self._tensors.values()) if is_in_place else ():
            self.add(tensor)

    @contextmanager
    def placed(self, is_in_place: bool) -> Iterator[None]:
        before = self.is_in_place
        self.place(is_in_place)
        try:
            yield
        finally:
            self.place(before)

    def add(self, tensor: Tensor) -> None:
        if not isinstance(tensor, _Guarded):
            self._tensors[id(tensor)], _GUARDS[id(tensor)], tensor.__class__ = tensor, self, _guarded(type(tensor))
            self._placed.add(id(tensor))


@contextmanager
def guards_paused() -> Iterator[None]:
    _PAUSES.append(None)
    try:
        yield
    finally:
        _PAUSES.pop()


def unguarded_type(tensor: Tensor) -> type:
    return type(tensor).__bases__[1] if isinstance(tensor, _Guarded) else type(tensor)


class _Guarded:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs, used = _name_of(func), kwargs or {}, list[Any]()
        written = [id(each) for each in tree_leaves(_written(name, args, kwargs))]
        first = _guard_of(args[0]) if args else None

        def use(tensor: Any) -> Tensor:
            # `x.to(weight)` takes only its dtype and its device.
            if (guard := _guard_of(tensor)) and (name not in ("to", "type_as") or tensor is args[0]):
                tensor = guard.on_use(tensor, name, id(tensor) in written)
            used.append(tensor)
            return tensor

        if kwargs or any(isinstance(each, list | tuple) for each in args):
            args, kwargs = tree_map_only(_Guarded, use, (args, kwargs))
        else:
            args = tuple(use(each) if isinstance(each, _Guarded) else each for each in args)
        # As their own classes, so that the function does exactly what it would without the guard.
        classes = [(each, type(each)) for each in used]
        for each in used:
            each.__class__ = unguarded_type(each)
        try:
            result = func(*args, **kwargs)
        finally:
            for each, guarded in classes:
                each.__class__ = guarded
        for each in (result if type(result) in (list, tuple) else [result]) if first and first.is_in_place else ():
            if isinstance(each, Tensor) and _is_view(each, args[0], name):
                first.add(each)  # type: ignore[union-attr]
        return result


@functools.cache
def _guarded(base: type) -> type:
    return type(base)(base.__name__, (_Guarded, base), {"__slots__": (), "__module__": base.__module__})


def _guard_of(value: Any) -> WeightGuard | None:
    return _GUARDS.get(id(value)) if isinstance(value, _Guarded) and not _PAUSES else None


def _name_of(func: Any) -> str:
    """Reading the attribute `data` is "data", and setting it is "data_"."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        # In a worker `data` is a property of ours, which has no name before Python 3.13.
        return getattr(func.__self__, "__name__", "data") + "_" * (name == "__set__")
    return name.partition(".")[0]


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
    is_operator = name == "__setitem__" or (name.startswith("__i") and name not in _NOT_IN_PLACE)
    writes_first = is_in_place or is_operator or kwargs.get("inplace") or name in _EXPOSING
    first = args[:1] or list(kwargs.values())[:1]
    return [*(first if writes_first else ()), kwargs.get("out", ())]


def _is_view(result: Tensor, source: Tensor, name: str) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        if is_shell(result) or is_shell(source):
            return name in ("data", "detach")
        return torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]
