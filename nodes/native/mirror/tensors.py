"""Tensors in the mirror. Their bytes travel beside the pickle, or are read from the file that they are mapped from."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..mapped_file import Location, MappedFile, locate, span_of
from ..sharding.rules import whole
from ..sharding.tensor import DISPATCHER, ShardedTensor, dense
from .kinds import Kind, Recipe, put

# The key under which a tensor's new values are sent.
VALUES = ("values",)
_SAMPLES = 4096
_FILES: "weakref.WeakValueDictionary[tuple[str, str], MappedFile]" = weakref.WeakValueDictionary()


class Blob(NamedTuple):
    """Bytes to send beside the pickle, as a flat tensor. They arrive as that tensor alone."""

    data: Tensor


class RemoteTensor(Tensor):
    """Stands in ComfyUI's process for a large tensor that a patch keeps in the workers. It is fetched if it is used."""

    value: Tensor | None
    fetch: Callable[["RemoteTensor"], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def fetched(self) -> Tensor:
        if self.value is None:
            self.value = self.fetch(self)
        return self.value

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.fetched())

    def tolist(self) -> Any:
        return self.fetched().tolist()

    def numpy(self, **options: Any) -> Any:  # type: ignore[override]
        return self.fetched().numpy(**options)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.fetched, (args, kwargs or {}))
        return op(*args, **kwargs)


def _shell(cls: Any, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def _remote(*geometry: Any) -> RemoteTensor:
    remote = _shell(RemoteTensor, *geometry)
    remote.value = None
    return remote


def remote_recipe(tensor: Tensor) -> Recipe:
    return _remote, (tensor.shape, dense(tensor.shape, tensor.dtype)[1], tensor.dtype, tensor.device)


def _is_shell(tensor: Tensor) -> bool:
    """Whether it is a subclass that keeps its values in its attributes, as a quantised tensor does."""
    is_ours = isinstance(tensor, ShardedTensor | RemoteTensor)
    return not is_ours and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, RemoteTensor):
        return tensor.fetched()
    if type(tensor) in (Tensor, torch.nn.Parameter, ShardedTensor):
        return whole(tensor)
    with torch._C.DisableTorchFunctionSubclass():
        return torch.detach(tensor)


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
    """A tensor's present values. They arrive as a new plain tensor."""

    tensor: Tensor

    def recipe(self) -> Recipe:
        tensor = _plain(self.tensor).resolve_conj().resolve_neg()
        if location := locate(tensor):
            return _from_file, (location, tensor.shape, tensor.stride(), tensor.dtype)
        tensor = tensor if span_of(tensor) <= tensor.numel() else tensor.contiguous()
        is_empty = tensor.is_meta or not tensor.numel()
        blob = None if is_empty else Blob(_as_bytes(tensor))
        return _from_bytes, (blob, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((span_of(tensor),), (1,)).view(torch.uint8)


def _tensor(cls: type, values: Tensor) -> Tensor:
    return values if cls is Tensor else Tensor._make_subclass(cls, values)  # type: ignore[type-var]


class Tensors(Kind):
    """The state is a tensor's attributes. Its values are watched through `fingerprint`."""

    def recipe(self, value: Any) -> Recipe:
        if _is_shell(value):
            return _shell, (type(value), value.shape, value.stride(), value.dtype, value.device)
        return _tensor, (Tensor if isinstance(value, ShardedTensor | RemoteTensor) else type(value), Values(value))

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {} if isinstance(value, ShardedTensor | RemoteTensor) else vars(value)

    def write(self, value: Any, key: Any, item: Any) -> None:
        if key != VALUES:
            put(vars(value), key, item)
        elif _can_take(value, item):
            value.copy_(item)
        else:
            value.data = item


def _can_take(tensor: Tensor, values: Tensor) -> bool:
    """Whether new values can be written into its memory, where its views see them too."""
    is_read_only = (file := MappedFile.holding(tensor)) and file.is_read_only
    is_alike = (tensor.shape, tensor.dtype) == (values.shape, values.dtype)
    return is_alike and not is_read_only and type(tensor) is not torch.nn.Parameter


def fingerprint(tensor: Tensor, is_weight: bool) -> Hashable:
    """Differs once the values do. Of a large weight that is not mapped, only a sample is read."""
    if _is_shell(tensor) or (isinstance(tensor, RemoteTensor) and tensor.value is None):
        return None
    tensor = _plain(tensor)
    about = tensor.shape, tensor.dtype, tensor.device
    if tensor.is_meta or not tensor.numel():
        return about
    if location := locate(tensor):
        return about, location
    data = _as_bytes(tensor if span_of(tensor) <= tensor.numel() else tensor.contiguous())
    if is_weight:
        data = data[:: len(data) // _SAMPLES | 1]
    elif len(data) % 8 == 0 and data.storage_offset() % 8 == 0:
        words = data.view(torch.int64)
        # The second sum notices values that have changed places.
        data = torch.stack([words.sum(), words[::3].sum(), words[: len(words) // 2].sum()]).view(torch.uint8)
    return about, hash(data.cpu().numpy().tobytes())
