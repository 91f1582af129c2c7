"""Objects that pickle themselves in their own way, and the pickler that the mirror's updates use too."""

import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from .classify import CONTAINERS, IMMUTABLE, OPAQUE, Classifier


class Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any]) -> None:
        self._refer = refer
        super().__init__(file)

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in IMMUTABLE else self._refer(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # cloudpickle would drop its file's name, which tracebacks show and Triton reads the source by.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickle_opaque(classifier: Classifier, value: Any, parts: list[Any] | None = None) -> bytes | None:
    """Its own pickle, or None if it has none. The nodes inside it are put in `parts`, and pickled as indices."""
    file, found = io.BytesIO(), [] if parts is None else parts

    def refer(inner: Any) -> int | None:
        if inner is value or type(inner) in CONTAINERS:
            return None
        kind = classifier.kind_of(inner)
        if type(inner) is not torch.device and (kind is None or kind is OPAQUE):
            return None
        found.append(inner)
        return len(found) - 1

    try:
        (pickler := Pickler(file, refer)).fast = True
        pickler.dump(value)
    except Exception:
        return None
    return file.getvalue()


def load_opaque(pickled: bytes, *parts: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        persistent_load = parts.__getitem__

    return Unpickler(io.BytesIO(pickled)).load()
