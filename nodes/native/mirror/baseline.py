"""What modules, classes and functions held when this pack was loaded, to tell later what another pack has changed."""

import sys
from collections.abc import Hashable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..fingerprints import weight_fingerprint
from .origins import is_stock_module

# The modules whose classes and functions are recorded too.
_IN_DEPTH = ("comfy.", "torch.nn.modules.", "torch._tensor")
FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
PLAIN = (type(None), bool, int, float, complex, str, bytes)
# By the owner's `id`: the owner, its attributes, and the contents of those that can be changed in place.
_RECORDS: dict[int, tuple[Any, dict[str, Any], dict[str, Hashable]]] = {}


def record() -> None:
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and is_stock_module(name):
            attributes_at_first(module)
            for owner in (*classes_of(module), *functions_of(module)) if name.startswith(_IN_DEPTH) else ():
                attributes_at_first(owner)


def attributes_of(owner: Any) -> Any:
    return {name: getattr(owner, name) for name in FUNCTION_FIELDS} if type(owner) is FunctionType else vars(owner)


def attributes_at_first(owner: Any) -> dict[str, Any]:
    """An owner that is newer than this pack is recorded when it is first asked about."""
    if id(owner) not in _RECORDS:
        attributes = dict(attributes_of(owner))
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        _RECORDS[id(owner)] = owner, attributes, tables_in(attributes) if str(home).startswith("comfy.") else {}
    return _RECORDS[id(owner)][1]


def tables_at_first(owner: Any) -> dict[str, Hashable]:
    attributes_at_first(owner)
    return _RECORDS[id(owner)][2]


def tables_in(attributes: dict[str, Any]) -> dict[str, Hashable]:
    """The contents of the tensors, arrays and containers of plain values. An empty one is a cache or a registry."""
    kinds = list | dict | set | np.ndarray | torch.Tensor
    found = {name: contents(each) for name, each in attributes.items() if isinstance(each, kinds) and name[:2] != "__"}
    return {name: each for name, each in found.items() if each}


def contents(value: Any, depth: int = 4) -> Any:
    """A copy to compare with later, or None if the value is more than plain data."""
    if isinstance(value, torch.Tensor):
        return weight_fingerprint(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if not depth or not isinstance(value, list | tuple | dict | set):
        return (repr(value),) if type(value) in PLAIN else None
    items = tuple(contents(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value))
    return None if None in items else items


def classes_of(owner: Any) -> Iterator[type]:
    """Those that a module defines, and those inside them."""
    home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    for each in list(vars(owner).values()):
        is_class = issubclass(type(each), type) and each.__module__ == home
        if is_class and (isinstance(owner, ModuleType) or each.__qualname__.startswith(f"{owner.__qualname__}.")):
            yield from (each, *classes_of(each))


def functions_of(module: Any) -> Iterator[FunctionType]:
    for owner in (module, *classes_of(module)):
        for each in list(vars(owner).values()):
            each = each.__func__ if type(each) in (staticmethod, classmethod) else each
            while type(each) is FunctionType:
                yield each
                each = vars(each).get("__wrapped__")
