"""The signature of a block's arguments. Of a dict of options it has only the entries that the block reads.

ComfyUI's options hold the block's own number and the step's, which would otherwise make every call unlike.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .signature import Signature


class _Missing:
    """The class itself is the value of a key that a dict lacks."""


class _Everything:
    """The class itself stands for all of a dict's keys."""


# The position of a dict among the arguments, and a key.
Read = tuple[int, Any]


def add_arguments(signature: Signature, values: Sequence[Any], reads: Sequence[Read] = ()) -> Signature:
    for each in values:
        signature.add(dict if type(each) is dict else each)
    for read in reads:
        add_read(signature, values, read)
    return signature


def add_read(signature: Signature, values: Sequence[Any], read: Read) -> None:
    options, key = values[read[0]], read[1]
    signature.add(options if key is _Everything else options.get(key, _Missing))


def _reading_everything(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: "WatchedDict", *args: Any, **kwargs: Any) -> Any:
        self.on_read(_Everything)
        return method(self, *args, **kwargs)

    return read


def _reading_one(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: "WatchedDict", key: Any, *args: Any) -> Any:
        self.on_read(key)
        return method(self, key, *args)

    return read


class WatchedDict(dict[Any, Any]):
    """A copy of a dict that reports each key before it is read. So do its own copies."""

    def __init__(self, entries: Any, on_read: Callable[[Any], None]) -> None:
        super().__init__(entries)
        self.on_read = on_read

    def copy(self) -> "WatchedDict":
        return WatchedDict(dict.items(self), self.on_read)

    def is_like(self, original: dict[Any, Any]) -> bool:
        entries = dict.items(self)
        return len(entries) == len(original) and all(original.get(key, _Missing) is each for key, each in entries)


for _name in ("__getitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(WatchedDict, _name, _reading_one(getattr(dict, _name)))
for _name in ("__iter__", "__reversed__", "__eq__", "__or__", "__ror__", "keys", "values", "items", "popitem"):
    setattr(WatchedDict, _name, _reading_everything(getattr(dict, _name)))
