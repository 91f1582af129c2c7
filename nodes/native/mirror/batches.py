"""Comparing a model's thousands of modules and tables with their last state, many at a time and without Python."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any


class Snapshot:
    """Of objects that are known to be unchanged. It holds for as long as they all have the very same contents."""

    def __init__(self, containers: Sequence[Any], instances: Sequence[Any]) -> None:
        """`containers` are dicts, or empty. `instances` keep everything in their `__dict__`."""
        self._instances = instances
        tables: list[Any] = [*containers, *map(vars, instances)]
        self._empty, self._full = [each for each in tables if not each], [each for each in tables if each]
        self._sizes, self._contents = list(map(len, self._full)), list(self._read())

    def _read(self) -> Any:
        values = chain.from_iterable(map(dict.values, self._full))
        return chain(map(type, self._instances), map(vars, self._instances), *self._full, values)

    def holds(self) -> bool:
        is_as_long = not any(self._empty) and list(map(len, self._full)) == self._sizes
        return is_as_long and all(map(operator.is_, self._read(), self._contents))
