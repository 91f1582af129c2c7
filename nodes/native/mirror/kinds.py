"""The kinds of mutable object: how to make an empty one, read what it holds, and change that.

What an object holds is read one level deep, as a dict, and compared by identity.
"""

import collections
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

State = dict[Any, Any]
# A function that makes the empty object, and its arguments.
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]


class MirrorError(Exception):
    """An object is, or has changed, in a way that cannot be passed on."""


class Absent:
    """The class itself is the value of a key that was removed."""


class Kind:
    # Objects are filled in this order, so that a class is whole before its instances, and those before they are hashed.
    order = 2

    def recipe(self, value: Any) -> Recipe:
        raise NotImplementedError

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {}

    def write(self, value: Any, key: Any, item: Any) -> None:
        raise NotImplementedError

    def changes(self, old: State, new: State) -> Iterable[tuple[Any, Any]]:
        yield from ((key, Absent) for key in old if key not in new)
        yield from ((key, item) for key, item in new.items() if old.get(key, Absent) is not item)

    def apply(self, value: Any, changes: Iterable[tuple[Any, Any]]) -> None:
        for key, item in changes:
            self.write(value, key, item)

    def holds(self, value: Any, state: State) -> bool:
        now = self.read(value)
        if len(now) != len(state):
            return False
        return not state or (all(map(operator.is_, now.values(), state.values())) and list(now) == list(state))


def put(table: Any, key: Any, item: Any) -> None:
    if item is Absent:
        table.pop(key, None)
    else:
        table[key] = item


class Dict(Kind):
    order = 3

    def recipe(self, value: Any) -> Recipe:
        return type(value), (value.default_factory,) if type(value) is collections.defaultdict else ()

    def read(self, value: Any) -> Mapping[Any, Any]:
        return value

    def write(self, value: Any, key: Any, item: Any) -> None:
        put(value, key, item)

    def changes(self, old: State, new: State) -> Iterable[tuple[Any, Any]]:
        kept = [key for key in old if key in new]
        if all(map(operator.is_, kept, new)):
            return super().changes(old, new)
        # The order has changed, and it decides which forward hook runs first.
        return (*((key, Absent) for key in old), *new.items())


class OrderedSet(set[Any]):
    """A set in a worker. It gives its items in the order that it has in ComfyUI's process, where hashes differ."""

    order: tuple[Any, ...] = ()

    def __iter__(self) -> Iterator[Any]:
        kept = dict.fromkeys(each for each in self.order if each in self)
        return iter(kept | dict.fromkeys(super().__iter__()))


class Items(Kind):
    """A list, a set or a deque. Any change sends it whole."""

    order = 3

    def recipe(self, value: Any) -> Recipe:
        return type(value), ((), value.maxlen) if type(value) is collections.deque else ()

    def read(self, value: Any) -> Mapping[Any, Any]:
        return dict(enumerate(value))

    def holds(self, value: Any, state: State) -> bool:
        return len(value) == len(state) and all(map(operator.is_, value, state.values()))

    def changes(self, old: State, new: State) -> Iterable[tuple[Any, Any]]:
        return [(None, tuple(new.values()))]

    def write(self, value: Any, key: Any, item: Any) -> None:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(item)
        if type(value) is OrderedSet:
            value.order = item


class Cell(Kind):
    def recipe(self, value: Any) -> Recipe:
        return CellType, ()

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {} if value == CellType() else {None: value.cell_contents}

    def write(self, value: Any, key: Any, item: Any) -> None:
        if item is Absent:
            del value.cell_contents
        else:
            value.cell_contents = item


def _new(cls: type) -> Any:
    return next(each for each in cls.__mro__ if each in (object, SimpleNamespace, *PLAIN_BASES)).__new__(cls)


class Instance(Kind):
    """An object that keeps all in its `__dict__`. Attributes that `is_local` picks stay in their own process."""

    def __init__(self, is_local: Callable[[str], bool] = lambda name: False) -> None:
        self._is_local = is_local

    def recipe(self, value: Any) -> Recipe:
        return _new, (type(value),)

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {"__class__": type(value), **object.__getattribute__(value, "__dict__")}

    def changes(self, old: State, new: State) -> Iterable[tuple[Any, Any]]:
        return (each for each in super().changes(old, new) if not self._is_local(each[0]))

    def write(self, value: Any, key: Any, item: Any) -> None:
        if key != "__class__":
            put(object.__getattribute__(value, "__dict__"), key, item)
        elif type(value) is not item:
            object.__setattr__(value, key, item)


class Slotted(Kind):
    """An object with `__slots__`, and perhaps a `__dict__` too."""

    def recipe(self, value: Any) -> Recipe:
        return _new, (type(value),)

    def read(self, value: Any) -> Mapping[Any, Any]:
        slots = {name: getattr(value, name, Absent) for name in slots_of(type(value))}
        return {name: item for name, item in slots.items() if item is not Absent} | getattr(value, "__dict__", {})

    def write(self, value: Any, key: Any, item: Any) -> None:
        if item is Absent:
            object.__delattr__(value, key)
        else:
            object.__setattr__(value, key, item)


def slots_of(cls: type) -> Collection[str]:
    own = (vars(each).items() for each in cls.__mro__ if "__slots__" in vars(each))
    return [name for items in own for name, item in items if isinstance(item, MemberDescriptorType)]


class Subclassed(Kind):
    """An instance of a subclass of dict or list, which has attributes as well as items."""

    order = 3

    def recipe(self, value: Any) -> Recipe:
        return _new, (type(value),)

    def read(self, value: Any) -> Mapping[Any, Any]:
        items = {(key,): item for key, item in (dict.items(value) if isinstance(value, dict) else enumerate(value))}
        return items | getattr(value, "__dict__", {})

    def changes(self, old: State, new: State) -> Iterable[tuple[Any, Any]]:
        return [(None, tuple(new.items()))]

    def write(self, value: Any, key: Any, item: Any) -> None:
        base: Any = next(each for each in type(value).__mro__ if each in PLAIN_BASES)
        base.clear(value)
        for name, each in item:
            if not isinstance(name, tuple):
                vars(value)[name] = each
            elif base is list:
                base.append(value, each)
            else:
                base.__setitem__(value, name[0], each)


def _partial(function: Any, *arguments: Any) -> Any:
    return functools.partial(function, *arguments)


class Partial(Kind):
    def recipe(self, value: Any) -> Recipe:
        return _partial, (value.func, *value.args)

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {(name,): item for name, item in value.keywords.items()} | vars(value)

    def write(self, value: Any, key: Any, item: Any) -> None:
        put(*((value.keywords, key[0]) if isinstance(key, tuple) else (vars(value), key)), item)


class ByValue(Kind):
    """An object whose contents are compared by value. `get` gives them as a plain value, and `set` takes that."""

    def __init__(self, make: Callable[[Any], Recipe], get: Callable[[Any], Any], set: Callable[..., Any]) -> None:
        self._make, self._get, self._set = make, get, set

    def recipe(self, value: Any) -> Recipe:
        return self._make(value)

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {None: self._get(value)}

    def holds(self, value: Any, state: State) -> bool:
        return self.read(value) == state

    def write(self, value: Any, key: Any, item: Any) -> None:
        self._set(value, item)


PLAIN_BASES = (collections.OrderedDict, dict, list)
GENERATOR = ByValue(
    lambda value: (torch.Generator, (value.device,)),
    lambda value: value.get_state().numpy().tobytes(),
    lambda value, state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
)
