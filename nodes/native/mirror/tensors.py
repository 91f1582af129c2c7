"""Tensors and arrays in the mirror. What crosses is their storage, so that views stay views.

Bytes travel beside the pickle. A model's weights cross one by one, or are read from the file that they are mapped from.
"""

import bisect
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ....dist_backend.sharded_tensor.dispatcher import DISPATCHER
from ....dist_backend.sharded_tensor.rules import whole
from ....dist_backend.sharded_tensor.tensor import ShardedTensor, span_of
from ..fingerprints import as_plain, bytes_of, fingerprint, is_shell, readable, storage_at
from ..mapped_file import Location, MappedFile, address_of, locate
from ..shared_weights import shared_copy
from ..weight_guard import unguarded_type
from .kinds import Kind, MirrorError, Recipe, State, put
from .remote import RemoteTensor

# The keys under which new values are sent, and a tensor's place in its storage.
VALUES, LAYOUT = ("values",), ("layout",)
_FILES: "weakref.WeakValueDictionary[tuple[str, str], MappedFile]" = weakref.WeakValueDictionary()


class Blob(NamedTuple):
    """Bytes to send beside the pickle, as a flat tensor. They arrive as that tensor alone."""

    data: Tensor


def _shell(cls: Any, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def _tensor(cls: type, values: Tensor) -> Tensor:
    return values if cls is Tensor else Tensor._make_subclass(cls, values)  # type: ignore[type-var]


def _storage(blob: Tensor | None, device: torch.device) -> UntypedStorage:
    blob = torch.empty(0, dtype=torch.uint8) if blob is None else blob
    fingerprint(data := blob.to(device, copy=True), blob)
    return data.untyped_storage()


def blob_of(storage: UntypedStorage) -> Blob | None:
    fingerprint(data := bytes_of(storage), copy := readable(data))
    return Blob(copy) if len(copy) else None


class Storages(Kind):
    """Its values are watched through a fingerprint."""

    order = 0

    def recipe(self, value: Any) -> Recipe:
        return _storage, (blob_of(value), value.device)

    def write(self, value: Any, key: Any, item: Any) -> None:
        if value.nbytes() != (size := 0 if item is None else len(item)):
            value.resize_(size)
        if size:
            fingerprint(bytes_of(value).copy_(item), item)


class SharedMemory:
    """The storages whose memory numpy may have too. One stands for all the storages and arrays that lie inside it."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._storages: dict[int, UntypedStorage] = {}

    def holding(self, storage: UntypedStorage) -> tuple[UntypedStorage, int]:
        """The storage that stands for this one, and where in it this one starts."""
        if storage.resizable() or not storage.nbytes() or storage.device.type != "cpu":
            return storage, 0
        start, stop = (start := address_of(bytes_of(storage))), start + storage.nbytes()
        if at := bisect.bisect_left(self._starts, stop):
            known = self._storages[before := self._starts[at - 1]]
            if before <= start and stop <= before + known.nbytes():
                return known, start - before
            if start < before + known.nbytes():
                raise MirrorError("a patch whose tensors and arrays share parts of their memory")
        self._starts.insert(at, start)
        self._storages[start] = storage
        return storage, 0

    def drop(self, storage: UntypedStorage) -> None:
        if self._storages and self._storages.get(start := address_of(bytes_of(storage))) is storage:
            del self._storages[start], self._starts[bisect.bisect_left(self._starts, start)]


class Layout(NamedTuple):
    """Where a tensor lies. It arrives as a new tensor that lies there."""

    storage: UntypedStorage
    start: int
    # A view that stays as it is, whatever is done to the tensor.
    view: Tensor

    def recipe(self) -> Recipe:
        view, (offset, rest) = self.view, divmod(self.start, self.view.itemsize)
        if rest:
            raise MirrorError("a patch whose tensors and arrays share parts of their memory")
        geometry = offset + view.storage_offset(), view.shape, view.stride()
        return _view, (self.storage, *geometry, view.dtype, view.is_conj(), view.is_neg())

    def describes(self, tensor: Tensor) -> bool:
        return tensor.is_set_to(self.view) and tensor.dtype is self.view.dtype


def _view(storage: Any, offset: int, shape: Any, strides: Any, dtype: Any, is_conj: bool, is_neg: bool) -> Tensor:
    view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    view = view._neg_view() if is_neg else view  # type: ignore[attr-defined]
    return view.conj() if is_conj else view


def _viewable(tensor: Tensor) -> Tensor | None:
    """The plain tensor behind it, or None if it has no storage in this process."""
    if type(tensor) is RemoteTensor:
        return tensor.value
    return None if is_shell(tensor) or tensor.is_meta else as_plain(tensor)


class Tensors(Kind):
    """The state is a tensor's attributes and its layout."""

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared

    def _layout(self, plain: Tensor) -> Layout:
        return Layout(*self._shared.holding(plain.untyped_storage()), plain.detach())

    def recipe(self, value: Any) -> Recipe:
        if type(value) is RemoteTensor:
            return _tensor, (Tensor, self._layout(value.fetched()))
        if type(value) is ShardedTensor:
            return _tensor, (Tensor, self._layout(whole(value)))
        if is_shell(value):
            return _shell, (type(value), value.shape, value.stride(), value.dtype, value.device)
        return _tensor, (type(value), Values(value) if value.is_meta else self._layout(as_plain(value)))

    def read(self, value: Any) -> Mapping[Any, Any]:
        attributes = {} if type(value) in (ShardedTensor, RemoteTensor) else vars(value)
        return attributes if (plain := _viewable(value)) is None else attributes | {LAYOUT: self._layout(plain)}

    def holds(self, value: Any, state: State) -> bool:
        if type(value) is Tensor and len(state) == 1 and (layout := state.get(LAYOUT)):
            return layout.describes(value) and not vars(value)
        return next(iter(self.changes(state, dict(self.read(value)))), None) is None

    def changes(self, old: State, new: State) -> Iterable[tuple[Any, Any]]:
        is_in_place = LAYOUT in old and LAYOUT in new and old[LAYOUT].describes(new[LAYOUT].view)
        return (each for each in super().changes(old, new) if each[0] != LAYOUT or not is_in_place)

    def write(self, value: Any, key: Any, item: Any) -> None:
        if key != LAYOUT:
            return put(vars(value), key, item)
        view = item.view if type(item) is Layout else item
        if type(value) is RemoteTensor:
            value.value = view
        elif type(value) is ShardedTensor:
            torch.utils.swap_tensors(value, view.detach())
        else:
            with torch._C.DisableTorchFunctionSubclass():
                value.data = view


def _array(storage: Any, start: int, shape: Any, strides: Any, fields: Any, is_writeable: bool) -> np.ndarray:
    array = np.ndarray(shape, np.lib.format.descr_to_dtype(fields), bytes_of(storage).numpy(), start, strides)
    array.flags.writeable = is_writeable
    return array


class Arrays(Kind):
    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared

    def recipe(self, value: Any) -> Recipe:
        root = value
        while isinstance(base := root.base, np.ndarray) or isinstance(base := getattr(base, "base", None), np.ndarray):
            root = base
        own = root.base.untyped_storage() if isinstance(root.base, Tensor) else _storage_around(root)
        storage, start = self._shared.holding(own)
        start = start + value.ctypes.data - address_of(bytes_of(own)) if value.size else 0
        fields = np.lib.format.dtype_to_descr(value.dtype)
        return _array, (storage, start, value.shape, value.strides, fields, value.flags.writeable)

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {"shape": value.shape}

    def holds(self, value: Any, state: State) -> bool:
        return value.shape == state.get("shape")

    def changes(self, old: State, new: State) -> Iterable[tuple[Any, Any]]:
        if old and old != new:
            raise MirrorError("a patch that changes an array's shape in place")
        return ()


def _storage_around(array: np.ndarray) -> UntypedStorage:
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start, size = array.ctypes.data + sum(min(0, each) for each in reaches), array.itemsize + sum(map(abs, reaches))
    return storage_at(start, size if array.size else 0, array)


def _from_file(location: Location, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    key = location.path, location.stamp
    # A worker with a GPU computes, and writes, on its copies there.
    file = _FILES.get(key) or _FILES.setdefault(key, MappedFile.of(*key, needs_writes=DISPATCHER.device.type == "cpu"))
    count = span_of(torch.empty_strided(shape, strides, device="meta"))
    return file.flat(location.start, count, dtype).as_strided(shape, strides).to(location.dtype)


def forget_files() -> None:
    """The next update maps its files afresh, since ComfyUI may have written to the weights of this one."""
    _FILES.clear()


def _from_bytes(data: Tensor | None, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if data is None:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return data.view(dtype).to(device).as_strided(shape, strides)


class Values(NamedTuple):
    """A weight's present values. They arrive as a new plain tensor."""

    tensor: Tensor

    def recipe(self) -> Recipe:
        tensor = as_plain(self.tensor).resolve_conj().resolve_neg()
        if (copy := shared_copy(tensor)) is not None and locate(copy):
            tensor = copy
        if location := locate(tensor):
            return _from_file, (location, tensor.shape, tensor.stride(), tensor.dtype)
        tensor = tensor if span_of(tensor) <= tensor.numel() else tensor.contiguous()
        is_empty = tensor.is_meta or not tensor.numel()
        data = None if is_empty else tensor.detach().as_strided((span_of(tensor),), (1,)).view(torch.uint8)
        # A weight that is on a GPU is copied only as its turn comes to be sent.
        blob = None if data is None else Blob(readable(data) if data.is_cpu else data)
        return _from_bytes, (blob, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class Weights(Kind):
    """A weight of the model or of a LoRA, or a view of one. A worker moves it, and must never write to it."""

    def recipe(self, value: Any) -> Recipe:
        if is_shell(value):
            return _shell, (unguarded_type(value), value.shape, value.stride(), value.dtype, value.device)
        return _tensor, (unguarded_type(value), Values(value))

    def read(self, value: Any) -> Mapping[Any, Any]:
        return vars(value)

    def write(self, value: Any, key: Any, item: Any) -> None:
        if key == VALUES:
            value.data = item
        else:
            put(vars(value), key, item)
