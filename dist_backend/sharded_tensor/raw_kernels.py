"""Running a kernel that takes raw memory, as Triton's and comfy-kitchen's do. A sharded tensor has none to give it."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatcher import ShardingError
from .rules import whole
from .tensor import ShardedTensor, empty_whole, geometry_of, sharding_of, span_of

# Takes the arguments in a flat list.
Kernel = Callable[[Sequence[Any]], Any]


def on_gathered(name: str, kernel: Kernel, arguments: Sequence[Any]) -> Any:
    """Give it every token, and take back what it writes."""
    return _with_copies(kernel, arguments, lambda tensor: whole(tensor.gathered(name)))[0]


class Launches:
    """Launches of kernels that return nothing, and whose grid and sizes were worked out from the whole shapes.

    Most such kernels take each token by itself, and need no other worker's. They are given tensors of the whole shape,
    with NaN in the other workers' places. A run's first launch shows whether that gives the very same bits.
    """

    def __init__(self) -> None:
        self._is_by_token: dict[Hashable, bool] = {}

    def end_run(self) -> None:
        self._is_by_token.clear()

    def launch(self, name: str, identity: Hashable, kernel: Kernel, arguments: Sequence[Any]) -> None:
        if not all(_is_dense(each) for each in arguments if type(each) is ShardedTensor):
            # The kernel has been told their strides, and may reach the memory in between.
            raise ShardingError(f"{name} is given a strided view of the tokens")
        key = identity, *map(_signature, arguments)
        if key not in self._is_by_token:
            self._is_by_token[key] = _launch_and_compare(name, kernel, arguments)
        elif self._is_by_token[key]:
            _with_copies(kernel, arguments, _among_nans)
        else:
            on_gathered(name, kernel, arguments)


def _launch_and_compare(name: str, kernel: Kernel, arguments: Sequence[Any]) -> bool:
    """Launch it on every token, and return whether each worker's own would have been enough."""
    tensors = {id(each): each for each in arguments if isinstance(each, Tensor)}
    # A tensor of indices could send the kernel to other tokens the next time.
    if not all(each.is_floating_point() and _is_dense(each) for each in tensors.values()):
        on_gathered(name, kernel, arguments)
        return False
    trial = {at: _among_nans(each) for at, each in tensors.items()}
    before = {at: each.clone() for at, each in tensors.items() if type(each) is not ShardedTensor}
    _, true = _with_copies(kernel, arguments, lambda tensor: whole(tensor.gathered(name)))
    kernel([trial.get(id(each), each) for each in arguments])
    is_alike = all(_has_bits_of(_own_part(trial[at], tensors[at]), _own_part(true[at], tensors[at])) for at in true)
    # What it writes into a whole tensor would have only this worker's tokens.
    is_alike &= all(_has_bits_of(trial[at], each) and _has_bits_of(tensors[at], each) for at, each in before.items())
    axes = {found.partition.axis for each in tensors.values() for found in _shardings(each)}
    vote = torch.full((1,), is_alike, dtype=torch.uint8, device=next(iter(true.values())).device)
    for axis in sorted(axes, key=lambda each: each.level):
        vote = axis.group.all_gather(vote).amin(0)
    return bool(vote)


def _with_copies(
    kernel: Kernel, arguments: Sequence[Any], copy_of: Callable[[Any], Tensor]
) -> tuple[Any, dict[int, Tensor]]:
    """Returns the kernel's result, and by each sharded tensor's `id` the whole one that it was given."""
    sharded = {id(each): each for each in arguments if type(each) is ShardedTensor}
    copies = {at: copy_of(each) if each.sharding else each.local.clone() for at, each in sharded.items()}
    memories = [each.memory for each in sharded.values()]
    # Comparing makes the host wait, so it is only for those that must not be written back unchanged.
    before = {
        at: _own_part(copies[at], each).clone()
        for at, each in sharded.items()
        if each.memory.source or memories.count(each.memory) > 1
    }
    result = kernel([copies.get(id(each), each) for each in arguments])
    for at, tensor in sharded.items():
        if at not in before or not _has_bits_of(_own_part(copies[at], tensor), before[at]):
            tensor.copy_(copies[at])
    return result, copies


def _among_nans(tensor: Tensor) -> Tensor:
    """A new tensor of the whole shape, with only this worker's values."""
    if type(tensor) is not ShardedTensor or not tensor.sharding:
        return whole(tensor).clone()
    tensor.memory.check_read()
    own, sharding, group = _among_nans(tensor.local), tensor.sharding, tensor.sharding.partition.axis.group
    nan = own.new_full((), math.nan)
    parts = [
        own if rank == group.rank else nan.expand(sharding.local_shape(tensor.shape, rank))
        for rank in range(group.size)
    ]
    return sharding.partition.paste(parts, sharding.dim, empty_whole(tensor))


def _shardings(tensor: Any) -> list[Any]:
    """From the outer axis in."""
    return [found, *_shardings(tensor.local)] if (found := sharding_of(tensor)) else []


def _own_part(values: Tensor, like: Tensor) -> Tensor:
    for dim, partition in _shardings(like):
        values = partition.cut(values, dim)
    return values


def _has_bits_of(one: Tensor, other: Tensor) -> bool:
    return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (one, other)))


def _is_dense(tensor: Tensor) -> bool:
    return span_of(tensor) == tensor.numel()


def _signature(value: Any) -> Hashable:
    return (geometry_of(value), *_shardings(value)) if isinstance(value, Tensor) else repr(value)
