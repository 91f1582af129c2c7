"""Large tensors that a patch makes in the workers and keeps. They stay there until ComfyUI's process uses one."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ....dist_backend.sharded_tensor.rules import whole
from ....dist_backend.sharded_tensor.tensor import ShardedTensor, geometry_of, span_of
from ..fingerprints import bytes_of, is_copy_on_write
from .kinds import Kind, MirrorError, Recipe

# A smaller storage is sent at once.
_LARGE_BYTES = 2**18


class RemoteMemory:
    """Stands in ComfyUI's process for the memory of such a tensor, which its views share."""


class RemoteMemories(Kind):
    def recipe(self, value: Any) -> Recipe:
        return RemoteMemory, ()


class RemoteTensor(Tensor):
    """Once it has been fetched, it stands for its `value`, and the workers get that as any other tensor."""

    value: Tensor | None
    memory: RemoteMemory
    fetch: Callable[["RemoteTensor"], None]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def fetched(self) -> Tensor:
        if self.value is None:
            self.fetch(self)
        assert self.value is not None
        return self.value

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.fetched().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            # The wrapper keeps its own record of these.
            torch._C.TensorBase.data.__set__(self, _wrapper(*geometry_of(value), value.device))  # type: ignore[attr-defined]
        self.fetched().data = value.data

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


def _wrapper(shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(RemoteTensor, shape, strides, offset, dtype=dtype, device=device)


def _remote(memory: RemoteMemory, *geometry: Any) -> RemoteTensor:
    remote = _wrapper(*geometry)
    torch._C._set_throw_on_mutable_data_ptr(remote)
    remote.value, remote.memory = None, memory
    return remote


def memory_of(tensor: Tensor) -> Any:
    """In a worker: what a tensor shares with its views. None if it is of a kind that is always sent."""
    if type(tensor) is ShardedTensor:
        return tensor.memory
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
    return tensor.untyped_storage() if is_plain and not (tensor.is_conj() or tensor.is_neg()) else None


def is_worth_keeping(memory: Any) -> bool:
    return not isinstance(memory, torch.UntypedStorage) or (memory.nbytes() > _LARGE_BYTES and memory.resizable())


def require_true_views(memories: Iterable[Any]) -> None:
    """A gathered copy can stand in for a view within a call, but no later write would reach from one to the other."""
    origins = []
    for memory in memories:
        while getattr(memory, "source", None):
            memory = memory.source
        origins.append(id(memory))
    if len(set(origins)) < len(origins):
        raise MirrorError("a patch that keeps its tokens together with a view of them that had to be gathered")


class RemoteTensors(Kind):
    def recipe(self, value: Any) -> Recipe:
        return _remote, (memory_of(value), *geometry_of(value), value.device)


def _once(tensor: Tensor) -> Tensor:
    """Without the repeats of a broadcast."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """In a worker: the bytes of the one storage that these would share in stock."""
    if type(first := tensors[0]) is not ShardedTensor:
        return bytes_of(first.untyped_storage())
    size = max((each.storage_offset() + span_of(each)) * each.itemsize for each in tensors)
    storage = (data := torch.zeros(int(size), dtype=torch.uint8, device=first.device)).untyped_storage()
    for each in tensors:
        view, values = _view_like(each, storage), whole(each)
        _once(view).copy_(values[tuple(map(slice, _once(view).shape))])
    return data


def unpack(data: Tensor, tensors: Sequence[RemoteTensor]) -> None:
    storage = data.to(tensors[0].device, copy=True).untyped_storage()
    for each in tensors:
        each.value = _view_like(each, storage)


def become_plain(tensor: Tensor) -> None:
    """Turn a fetched tensor into its value, so that kernels can read its memory. No operation may be running on it."""
    if type(tensor) is RemoteTensor and tensor.value is not None and not weakref.getweakrefcount(tensor):
        torch.utils.swap_tensors(tensor, tensor.value.detach())


def _view_like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    shape, strides, offset, dtype = geometry_of(tensor)
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


class Backup:
    """In a worker: a remote tensor as it was before a call. It takes memory only once the call writes to that."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._geometry, self._memory = tensor, geometry_of(tensor), memory_of(tensor)
        self._view = tensor.detach()
        while type(tensor) is ShardedTensor:
            tensor = tensor.local
        self._bytes = bytes_of(tensor.untyped_storage())
        # A write to a lazily copied storage moves it, which would leave a numpy view of it behind.
        self._before = (torch._lazy_clone if tensor.untyped_storage().resizable() else torch.clone)(self._bytes)

    @property
    def is_moved(self) -> bool:
        """Whether the tensor now has other memory or another shape, which its stand-in cannot follow."""
        return memory_of(self._tensor) is not self._memory or geometry_of(self._tensor) != self._geometry

    @property
    def is_written(self) -> bool:
        return not is_copy_on_write(self._bytes)

    def restore(self) -> None:
        if self.is_moved:
            self._tensor.data = self._view
        if self.is_written:
            self._bytes.copy_(self._before)
