"""All that a block's code could branch on, and the tensors and layers that it can reach.

Two calls with equal keys do the same operations on their leaves, so one's recording serves the other.
"""

import enum
import functools
import gc
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..sharded_tensor.tensor import ShardedTensor

PLAIN = frozenset({type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device, torch.Size})
# Of a module's own tables, those that its call reads.
_READ = ("training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_UNREAD = frozenset({*vars(nn.Module()), "_compiled_call_impl"}.difference(_READ))
_OWN_PACKAGE = __name__.rsplit(".", 3)[0] + "."
_MOST_OBJECTS = 5000


class UnrecordableError(Exception):
    """Its text says what the block does, after "a block"."""


class Origins(Protocol):
    # Attributes that the host sets on modules for its own use. Only their presence counts.
    private_attributes: Collection[str]

    def is_foreign(self, value: FunctionType | ModuleType | type) -> bool:
        """Whether this is a third party's code, which may keep state anywhere."""


class Identity:
    """Compares an object by identity, and keeps it alive so that no other takes its place."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.value is self.value


def innermost(tensor: Tensor) -> Tensor:
    """The plain tensor with this worker's values."""
    while type(tensor) is ShardedTensor:
        tensor = tensor.local
    return tensor


def wrappers_of(tensor: Any) -> Iterator[ShardedTensor]:
    while type(tensor) is ShardedTensor:
        yield tensor
        tensor = tensor.local


class Signature:
    def __init__(self, origins: Origins, is_thorough: bool) -> None:
        """A thorough one also follows the globals that functions name."""
        self._origins, self._is_thorough = origins, is_thorough
        self.on_leaf: Callable[[Any], None] | None = None
        self.key: list[Any] = []
        self.leaves: list[Any] = []
        # By `id`, or by the address of a tensor's implementation. Each keeps its object alive.
        self._seen: dict[int, tuple[int, object]] = {}
        self._own: Collection[nn.Module] = ()

    def add_block(self, block: nn.Module) -> None:
        self._own = set(block.modules())
        self.add(block)

    def guard(self) -> Callable[[], bool]:
        """A quick test that every object that has been added still holds what it did."""
        seen = [each for _, each in self._seen.values() if not isinstance(each, Tensor | type | ModuleType)]
        tables = (vars(each) for each in seen if isinstance(each, nn.Module))
        seen += [each for table in tables for each in (table, table["_forward_hooks"], table["_forward_pre_hooks"])]
        seen += [cell for each in seen if type(each) is FunctionType for cell in each.__closure__ or ()]
        before = gc.get_referents(*seen)
        return lambda: len(now := gc.get_referents(*seen)) == len(before) and all(map(operator.is_, now, before))

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in PLAIN:
            self.key += (kind, value)
        elif kind is tuple or (kind is list and not value):
            self.key += (kind, len(value))
            for each in value:
                self.add(each)
        elif issubclass(kind, Tensor):
            self._add_tensor(value)
        elif kind is MethodType:
            self.add((value.__func__, value.__self__))
        elif self._is_new(id(value), value):
            self._add_object(value)

    def _is_new(self, identity: int, value: object) -> bool:
        if seen := self._seen.get(identity):
            self.key += (Identity, seen[0])
            return False
        self._seen[identity] = len(self._seen), value
        if len(self._seen) > _MOST_OBJECTS:
            raise UnrecordableError(f"can reach over {_MOST_OBJECTS} objects")
        return True

    def _add_leaf(self, value: Any) -> None:
        self.leaves.append(value)
        if self.on_leaf:
            self.on_leaf(value)

    def _add_tensor(self, tensor: Tensor) -> None:
        local = innermost(tensor)
        with torch._C.DisableTorchFunction():
            self.key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            is_new = self._is_new(local._cdata, tensor)
        if local is not tensor:
            self.key += [each.sharding for each in wrappers_of(tensor)]
        if is_new:
            self._add_leaf(tensor)
            if local is tensor and vars(tensor) and not hasattr(tensor, "__tensor_flatten__"):
                self.add(vars(tensor))

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, dict):
            self.key += (kind, len(value))
            for pair in value.items():
                self.add(pair)
        elif isinstance(value, list | tuple | set | frozenset):
            self.key.append(kind)
            self.add(tuple(value))
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif kind is FunctionType:
            self._add_function(value)
        elif kind is functools.partial:
            self.add((value.func, value.args, value.keywords))
        elif kind is slice:
            self.add((value.start, value.stop, value.step))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, np.generic | enum.Enum):
            self.key += (kind, value)
        elif isinstance(value, np.ndarray):
            raise UnrecordableError("can reach a numpy array")
        elif _is_data(value):
            slots = (name for each in kind.__mro__ for name in vars(each).get("__slots__", ()))
            self.add((kind, getattr(value, "__dict__", None), *(getattr(value, name, None) for name in slots)))
        else:
            self.key.append(Identity(value))

    def _add_module(self, module: nn.Module) -> None:
        if module in self._own:
            self._add_leaf(module)
        else:
            self.key.append(Identity(module))
        self.add(type(module))
        for name, value in vars(module).items():
            if name in _UNREAD or (name in _READ and not value):
                continue
            self.key.append(name)
            if type(value) in PLAIN or (module in self._own and name not in self._origins.private_attributes):
                self.add(value)

    def _add_class(self, kind: type) -> None:
        self.key.append(Identity(kind))
        if self._is_thorough:
            self.add(getattr(kind, "forward", None))
            for base in filter(self._origins.is_foreign, kind.__mro__):
                own = vars(base).items()
                self.add(tuple(each for name, each in own if name[:2] != "__" or name in ("__call__", "__get__")))

    def _add_function(self, function: FunctionType) -> None:
        is_foreign = self._is_thorough and self._origins.is_foreign(function)
        if is_foreign or "<locals>" in function.__qualname__:
            self.key.append(Identity(function.__code__))
            cells = (each.cell_contents for each in function.__closure__ or () if each != CellType())
            self.add((*cells, function.__defaults__, function.__kwdefaults__, vars(function)))
        else:
            self.key.append(Identity(function))
        names = _names_in(function.__code__) if self._is_thorough else ()
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            if not is_foreign:
                self.key.append(Identity(value))
            elif isinstance(value, ModuleType) and self._origins.is_foreign(value):
                self.add(tuple(vars(value).get(name) for name in names))
            else:
                self.add(value)


def _is_data(value: object) -> bool:
    """Whether an object's attributes say all about it."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    is_python = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
    is_machinery = kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "torch", "triton")
    is_code = isinstance(value, ModuleType | BuiltinFunctionType)
    return is_python and not (is_machinery or is_code or kind.__module__.startswith(_OWN_PACKAGE))


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
