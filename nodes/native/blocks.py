"""Where a model's tensors become sharded: as they enter a block, or one of its linear layers.

Nothing here knows any model. A block is a member of a list of modules that has at least two linear layers.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .sharding.partition import Axis, Partition, Sharding
from .sharding.rules import whole
from .sharding.tensor import DISPATCHER, Memory, ShardedTensor, dense, geometry_of, local_part, sharding_of
from .trace import Trace

# A shorter dim is more likely to be a batch, or a few tokens that are not worth an exchange.
_FEWEST_TOKENS = 16
_MINOR_STREAM = 4
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass
class Forward:
    """One call of the model."""

    # None where there is one worker along that axis.
    rows: Axis | None
    sequence: Axis | None
    checkpoint: Callable[[str], object]
    # Whether another holder of this tensor needs it to stay plain.
    is_shared: Callable[[Tensor], bool]
    trace: Trace
    # How many tokens the latest block's hidden state has, over all its rows.
    tokens: int = 0
    # The latest block, and whether it was called as a module and has not returned.
    block: str | None = None
    is_in_block: bool = False
    is_split: bool = False


def _is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features") and not module._modules


def _is_stock(module: Any) -> bool:
    """Whether this linear layer is known to treat each token by itself."""
    if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks:
        return False
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return False
    # Without a stored scale, this format scales its input by the largest value of all the tokens.
    if getattr(module, "quant_format", None) == "nvfp4" and getattr(module, "input_scale", None) is None:
        return False
    return getattr(type(module).forward, "__globals__", {}).get("__name__") in ("comfy.ops", "torch.nn.modules.linear")


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        is_member = isinstance(module, _LISTS) and not isinstance(child, _LISTS)
        if is_member and sum(map(_is_linear, child.modules())) >= 2:
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


class BlockHooks:
    def __init__(self) -> None:
        self.forward: Forward
        self._hooked: list[nn.Module] = []
        self.count = self._most_tokens = 0
        # By a block's class: the further arguments that it writes sharded values into.
        self._written: dict[type, set[int]] = {}

    def attach(self, model: nn.Module) -> bool:
        """Returns whether anything had to change. `_compiled_call_impl` goes round a module's own hooks and forward."""
        if (modules := list(model.modules())) == self._hooked:
            return False
        for module in self._hooked:
            vars(module).pop("_compiled_call_impl", None)
        blocks = list(_blocks(model))
        inside = {layer: name for name, block in blocks for layer in block.modules()}
        for module in filter(_is_linear, modules):
            vars(module)["_compiled_call_impl"] = functools.partial(self._linear, module, inside.get(module))
        for name, block in blocks:
            vars(block)["_compiled_call_impl"] = functools.partial(self._block, name, block)
        self._hooked, self.count = modules, len(blocks)
        return True

    def end_run(self) -> None:
        self._most_tokens = 0

    def _block(self, name: str, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward = self.forward
        given = (*args, *kwargs.values())
        tensors = [each for value in given for each in (value if type(value) in (list, tuple) else [value])]
        tensors = [each for each in tensors if isinstance(each, Tensor) and each.is_floating_point() and each.ndim > 1]
        hidden = next(filter(_is_long, tensors), None)
        self._enter(name, hidden)
        written = self._written.setdefault(type(block), set())
        if hidden is not None:
            self._most_tokens = max(self._most_tokens, tokens := math.prod(hidden.shape[:-1]))
            # A text refiner's few tokens are not worth an exchange. The first call cannot know that they are few.
            forward.tokens = max(tokens, self._most_tokens // _MINOR_STREAM)
        for at, tensor in enumerate(tensors):
            is_wanted = at in written or (math.prod(tensor.shape[:-1]) >= forward.tokens and tensor is hidden)
            if is_wanted and self._can_swap(tensor) and (sharded := self._shard(tensor)) is not tensor:
                # The caller's own tensor becomes the sharded one, so it sees what the block writes in place.
                torch.utils.swap_tensors(tensor, sharded)
                del sharded
        DISPATCHER.on_write_to_whole = lambda target: written.update(
            at for at, each in enumerate(tensors) if each is target
        )
        try:
            forward.is_in_block = True
            return block._call_impl(*args, **kwargs)
        finally:
            forward.is_in_block, DISPATCHER.on_write_to_whole = False, _ignore
            forward.trace.count_gathers()

    def _enter(self, name: str, hidden: Tensor | None) -> None:
        self.forward.checkpoint(f"in the block {name}")
        self.forward.trace.block(hidden)
        self.forward.block = name

    def _can_swap(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or self.forward.is_shared(tensor) or tensor._use_count() > 1:  # type: ignore[attr-defined]
            return False
        # The tensor and the storage's Python object are two users. A third is a view, which would be left behind.
        return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2 and 0 not in tensor.stride()

    def _shard(self, tensor: Tensor, as_copy: bool = True) -> Tensor:
        """Without `as_copy` it shares the tensor's memory, and may only be read."""
        forward, dim, shardings = self.forward, _token_dim(tensor), []
        if forward.rows and dim and len(tensor) >= forward.rows.group.size:
            shardings.append(Sharding(0, Partition.even(forward.rows, len(tensor))))
        if forward.sequence:
            shardings.append(Sharding(dim, Partition.even(forward.sequence, tensor.shape[dim])))
        forward.is_split |= bool(shardings)
        return _nested(tensor, shardings, as_copy) if shardings else tensor

    def _linear(self, layer: Any, block: str | None, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(x := args[0], Tensor):
            return layer._call_impl(*args, **kwargs)
        x = self._enter_linear(layer, block, x)
        if not _is_stock(layer):
            return layer._call_impl(x)
        # It writes to no weight, so `WeightGuard` need not slow it down.
        with torch._C.DisableTorchFunctionSubclass() if type(x) in (Tensor, ShardedTensor) else nullcontext():
            return _on_own_tokens(layer._call_impl, x)

    def fused_linear(self, function: Callable[..., Tensor], layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Runs ComfyUI's `linear_input_act`, which may hand a layer's weights to a kernel and never call the layer."""
        hook = vars(layer).get("_compiled_call_impl")
        if hook is None or not _is_stock(layer):
            return function(layer, x, *args, **kwargs)
        x, given = self._enter_linear(layer, hook.args[1], x), (*args, *kwargs.values())

        def call(x: Tensor, *given: Any) -> Tensor:
            return function(layer, x, *given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        # The layer must not shard this worker's own tokens again.
        del vars(layer)["_compiled_call_impl"]
        try:
            return _on_own_tokens(call, x, *given)
        finally:
            vars(layer)["_compiled_call_impl"] = hook

    def _enter_linear(self, layer: Any, block: str | None, x: Tensor) -> Tensor:
        forward, tokens = self.forward, math.prod(x.shape[:-1])
        if block and not forward.is_in_block:
            # The model, or a patch, runs the block by another method than calling it.
            forward.tokens = max(forward.tokens, tokens)
            if block != forward.block:
                self._enter(block, x)
            forward.trace.count_gathers()
        if block and type(x) is Tensor and tokens >= forward.tokens and _is_long(x):
            x = self._shard(x, as_copy=False)
        forward.trace.linear(x, layer.in_features, layer.out_features)
        return x


def _ignore(tensor: Tensor) -> None:
    pass


def _is_long(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and math.prod(tensor.shape[tensor.ndim > 2 : -1]) >= _FEWEST_TOKENS


def _token_dim(tensor: Tensor) -> int:
    """The longest dim that is neither the batch nor the features."""
    return max(range(tensor.ndim > 2, tensor.ndim - 1), key=tensor.shape.__getitem__)


def _nested(tensor: Tensor, shardings: list[Sharding], as_copy: bool) -> Tensor:
    if not shardings:
        return tensor.clone() if as_copy else tensor
    local = _nested(shardings[0].partition.cut(tensor, shardings[0].dim), shardings[1:], as_copy)
    return ShardedTensor(local, shardings[0], geometry_of(tensor), Memory(None if as_copy else Memory()))


def _on_own_tokens(layer: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    """Quantised layers have kernels of their own, which take only plain tensors.

    Tensors among the `others`, such as a residual, line up with `x` as in broadcasting.
    """
    if (sharding := sharding_of(x)) and sharding.dim < x.ndim - 1:
        parts = (_lined_up(each, x, sharding) for each in others)
        out = _on_own_tokens(layer, local_part(x, sharding, "linear"), *parts)
        return ShardedTensor(out, sharding, dense((*x.shape[:-1], out.shape[-1]), out.dtype), Memory())
    x, *given = (
        whole(each.gathered("a linear layer")) if type(each) is ShardedTensor else each for each in (x, *others)
    )
    if x.numel():
        return layer(x, *given)
    # A worker with no token. Kernels take no empty input, so one token of zeros shows the output's width and dtype.
    x, shape = x.new_zeros(1, x.shape[-1]), x.shape[:-1]
    given = [each.new_zeros(1, each.shape[-1]) if getattr(each, "ndim", 0) > 1 else each for each in given]
    return (out := layer(x, *given)).new_empty((*shape, out.shape[-1]))


def _lined_up(value: Any, x: Tensor, sharding: Sharding) -> Any:
    dim = sharding.dim - x.ndim + getattr(value, "ndim", 0)
    if not isinstance(value, Tensor) or dim < 0 or value.shape[dim] != x.shape[sharding.dim]:
        return value
    return local_part(value, Sharding(dim, sharding.partition), "linear")
