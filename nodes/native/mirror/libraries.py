"""The globals of importable modules that a pack's code may read. A worker's own import would give it other values."""

import dataclasses
import os
import sys
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import code
from .baseline import PLAIN, attributes_at_first
from .classify import IMPORTED
from .heap import Heap
from .kinds import Absent
from .origins import home_of, is_foreign, is_own, is_stock_module

# What these had from the start describes the process, so each process keeps its own.
_OF_THE_PROCESS = ("sys", "comfy.model_management", "comfy.memory_management", "comfy.utils", "torch.cuda")
_DATA = (*PLAIN, tuple, frozenset, list, dict, set, SimpleNamespace, np.ndarray, np.generic, torch.Tensor)
# How many calls deep a library's own functions are followed.
_DEPTH = 3


class LibraryGlobals:
    def __init__(self, heap: Heap) -> None:
        self._heap, self._searched_for = heap, object()
        # For each module, the names that may be looked up in it.
        self._names: dict[ModuleType, set[str]] = {}

    def find(self) -> tuple[tuple[Any, str, Any], ...]:
        """Each as (the module, the name, the value)."""
        names, imported = self._heap.classifier.namespace.names, [each.value for each in self._heap.of_kind(IMPORTED)]
        named = [each for each in imported if not isinstance(each, ModuleType) or each not in self._names]
        if (key := (len(names), len(sys.modules), frozenset(map(id, named)))) != self._searched_for:
            self._searched_for, self._names = key, {}
            self._follow([*imported, *map(sys.modules.get, code.modules_named(names))], names, _DEPTH)
        found = [
            (module, name, value)
            for module, wanted in self._names.items()
            for name in sorted(vars(module).keys() & wanted)
            if _may_differ(module, name, value := vars(module)[name], is_named_by_pack=name in names)
        ]
        reads_variables = any(not each.isdisjoint(("environ", "getenv")) for each in (names, *self._names.values()))
        return (*found, *[(os, "environ", os.environ)] * reads_variables)

    def _follow(self, values: Iterable[Any], names: Collection[str], depth: int) -> None:
        for value in values:
            if isinstance(value, ModuleType):
                known = self._names.setdefault(value, set())
                new = {*names} - known
                known |= new
                self._follow([each for name, each in list(vars(value).items()) if name in new], new and names, depth)
            elif type(value) is FunctionType or issubclass(type(value), type):
                home = sys.modules.get(str(home_of(value)))
                if not depth or home is None or is_stock_module(home.__name__):
                    continue
                for each in vars(value).values() if isinstance(value, type) else [value]:
                    if type(each) is FunctionType:
                        self._follow([home], code.names_in(each.__code__), depth - 1)


def _may_differ(module: ModuleType, name: str, value: Any, is_named_by_pack: bool) -> bool:
    if name[:2] == "__" or isinstance(value, ModuleType) or is_own(module.__name__) or is_own(str(home_of(value))):
        return False
    if not is_stock_module(module.__name__):
        is_data = isinstance(value, _DATA) or (dataclasses.is_dataclass(value) and not callable(value))
        return is_data or is_foreign(value) or (is_named_by_pack and not callable(value))
    first = attributes_at_first(module).get(name, Absent)
    return first is Absent or (first is not value and module.__name__ not in _OF_THE_PROCESS)
