"""`ShardedTensor`: it has the whole tensor's shape, and holds only this worker's part.

Each operation on one comes to `__torch_dispatch__`. With a rule it runs on the local parts. With none its inputs are
gathered first, so the unknown is slower and never wrong.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import spatial_rules as spatial_rules
from . import view_rules as view_rules
from .dispatcher import DISPATCHER, Runner, ShardingError
from .partition import Sharding, all_gather, all_to_all
from .rules import META_KERNELS, Call, Strategy, aten, rule_for, whole

_DATA: Any = torch._C.TensorBase.data
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# A tensor's shape, strides, storage offset and dtype.
Geometry = tuple[torch.Size, tuple[int, ...], int, torch.dtype]


class Memory:
    """Shared by a tensor and its views, to notice when a copy that stands in for a view would differ from one."""

    __slots__ = ("source", "source_writes", "writes")

    def __init__(self, source: "Memory | None" = None) -> None:
        """With a `source`, this is a copy of that memory where stock has a view."""
        self.writes, self.source, self.source_writes = 0, source, source.writes if source else 0

    def check_read(self) -> None:
        if self.source:
            self.source.check_read()
            if self.source.writes != self.source_writes:
                raise ShardingError("a tensor was changed in place while a gathered copy of it was in use")

    def write(self) -> None:
        if self.source:
            raise ShardingError("a write to a gathered copy of a tensor would be lost")
        self.writes += 1


class ShardedTensor(Tensor):
    """With no `sharding`, `local` is a whole copy that stands in for a view, and may only be read."""

    local: Tensor
    sharding: Sharding | None
    memory: Memory
    geometry: Geometry
    # What stands for it on a `Tape`.
    taped: Any = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, local: Tensor, sharding: Sharding | None, geometry: Geometry, memory: Memory) -> Any:
        shape, strides, offset, dtype = geometry
        self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=local.device)
        # A kernel that takes raw pointers would otherwise read from address 0.
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.local, self.sharding, self.geometry, self.memory = local, sharding, geometry, memory
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(whole(self))

    def __format__(self, spec: str) -> str:
        return format(whole(self), spec)

    def gathered(self, reason: str = "a read") -> Tensor:
        self.memory.check_read()
        if self.sharding is None:
            return self.local
        DISPATCHER.on_gather(reason, self.numel() * self.itemsize)
        return all_gather(whole(self.local), self.sharding, empty_whole(self), DISPATCHER.device)

    def tolist(self) -> Any:
        return whole(self).tolist()

    def numpy(self, **options: Any) -> Any:  # type: ignore[override]
        return whole(self).numpy(**options)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if handler := DISPATCHER.handlers.get(op):
            return handler(*args, **kwargs)
        tensors: list[Tensor] = []
        key = op, _signature(args, tensors), tuple(kwargs), _signature(kwargs.values(), tensors)
        if (planned := DISPATCHER.runners.get(key)) is None:
            planned = DISPATCHER.runners[key] = _plan(op, tensors, args, kwargs), _tag(op, (*args, *kwargs.values()))
        runner, tag = planned
        if tag:
            DISPATCHER.history = hash((DISPATCHER.history, tag))
        return runner(tensors, args, kwargs)


def _tag(op: Any, arguments: tuple[Any, ...]) -> int:
    """Operations that only move values are left out, since each worker rightly cuts and pastes in its own way."""
    factors = [each for each in arguments if type(each) is float]
    computes = factors or {torch.Tag.pointwise, getattr(torch.Tag, "reduction", None)} & {*op.tags}
    return zlib.crc32(f"{op}{factors}".encode()) if computes and op is not aten.clone.default else 0


def data(tensor: Tensor) -> Tensor:
    """From Python 3.13 on, a property has its getter's name."""
    return tensor.detach() if type(tensor) is ShardedTensor else _DATA.__get__(tensor)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    if type(tensor) is ShardedTensor:
        torch.utils.swap_tensors(tensor, value.detach())
    else:
        _DATA.__set__(tensor, whole(value))


def follow_data_assignments() -> None:
    """torch's own `x.data = y` is no operation that a subclass sees, and would leave the local parts behind."""
    Tensor.data = property(data, _set_data)  # type: ignore[assignment]


def empty_whole(like: ShardedTensor) -> Tensor:
    """A plain tensor of the whole shape, with its dims in the same order in memory."""
    order = sorted(range(like.ndim), key=lambda dim: -like.geometry[1][dim])
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def span_of(tensor: Tensor) -> int:
    """How many elements of its storage lie between a tensor's first and its last."""
    return tensor.numel() and 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype


def dense(shape: Sequence[int], dtype: torch.dtype) -> Geometry:
    return geometry_of(_meta_empty(tuple(shape), dtype))


@functools.lru_cache(1024)
def _meta_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _signature(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All that a rule can see of these arguments. Their tensors are appended to `tensors`."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor:
            tensors.append(value)
            key.append((value.geometry, value.sharding))
        elif isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype))
        else:
            key.append(_signature(value, tensors) if kind is list or kind is tuple else (kind, value))
    return tuple(key)


def _filled(values: Any, take: Callable[[], Any]) -> list[Any]:
    """`values`, with each tensor replaced by the next that `take` gives."""
    return [
        take() if isinstance(each, Tensor) else _filled(each, take) if type(each) in (list, tuple) else each
        for each in values
    ]


def call_with(op: Any, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    """Call `op` with these tensors in the place of those among the arguments."""
    take = iter(tensors).__next__
    return op(*_filled(args, take), **dict(zip(kwargs, _filled(kwargs.values(), take), strict=True)))


def sharding_of(tensor: Tensor) -> Sharding | None:
    return tensor.sharding if type(tensor) is ShardedTensor else None


def local_part(tensor: Tensor, wanted: Sharding | None, reason: str) -> Tensor:
    """This worker's part of `tensor` under that sharding, or with none the whole."""
    if type(tensor) is ShardedTensor:
        held = tensor.sharding
        if held == wanted:
            tensor.memory.check_read()
            return tensor.local
        if held and wanted and held.partition.axis is wanted.partition.axis and held.dim != wanted.dim:
            tensor.memory.check_read()
            return all_to_all(whole(tensor.local), tensor.shape, held, wanted, DISPATCHER.device)
        is_inner = held and wanted and wanted.partition.axis.level > held.partition.axis.level
        tensor = tensor if is_inner else tensor.gathered(reason)
    return wanted.partition.cut(tensor, wanted.dim) if wanted else tensor


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """Which of its tensor arguments the operation writes to."""
    written: list[int] = []
    schema, seen = {each.name: each for each in op._schema.arguments}, list[Tensor]()
    for name, value in (*zip(schema, args, strict=False), *kwargs.items()):
        before = len(seen)
        _signature([value], seen)
        if schema[name].alias_info and schema[name].alias_info.is_write:
            written += range(before, len(seen))
    return written


def _plan(op: Any, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Runner:
    if torch.Tag.inplace_view in op.tags:
        raise ShardingError(f"{op.name()} changes a sharded tensor's shape in place")
    rule, written = rule_for(op), written_by(op, args, kwargs)
    if rule is None and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
        # torch's own definition in simpler operations, each of which comes here again.
        return lambda tensors, args, kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)
    call = _on_meta(op, tensors, args, kwargs) if rule else None
    strategy = rule(call) if rule and call else None
    if call and strategy and all(_stays(tensors[at], strategy.inputs.get(id(call.tensors[at]))) for at in written):
        return _local_runner(call, strategy, written)
    return functools.partial(_run_gathered, op, written)


def _stays(tensor: Tensor, wanted: Sharding | None) -> bool:
    return wanted is not None and sharding_of(tensor) == wanted


def _on_meta(op: Any, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    held = [each for each in map(sharding_of, tensors) if each]
    if not held:
        return None
    axis, metas = max((each.partition.axis for each in held), key=lambda each: each.level), []
    for shape, strides, offset, dtype in map(geometry_of, tensors):
        size = offset + 1 + sum(max(0, length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        metas.append(torch.empty(size, dtype=dtype, device="meta").as_strided(shape, strides, offset))
    take = iter(metas).__next__
    given = dict(zip((each.name for each in op._schema.arguments), _filled(args, take), strict=False))
    given |= dict(zip(kwargs, _filled(kwargs.values(), take), strict=True))
    arguments = {each.name: each.default_value for each in op._schema.arguments if each.has_default_value()} | given
    on_meta = given | ({"device": torch.device("meta"), "pin_memory": None} if "device" in given else {})
    try:
        # Strides here can differ from a real kernel's, so a `view` that stock makes may be possible only as a copy.
        if op is aten.view.default:
            result = metas[0].reshape(given["size"])
        else:
            result = META_KERNELS.get(op, op)(*_positional(op, on_meta), **_named(op, on_meta))
    except Exception:
        # The real operation on whole tensors then raises what stock would.
        return None
    pairs = zip(metas, map(sharding_of, tensors), strict=True)
    shardings = {id(meta): each for meta, each in pairs if each and each.partition.axis is axis}
    return Call(op, arguments, given, result, metas, shardings, axis)


def _positional(op: Any, given: dict[str, Any]) -> list[Any]:
    return [given[each.name] for each in op._schema.arguments if not each.kwarg_only and each.name in given]


def _named(op: Any, given: dict[str, Any]) -> dict[str, Any]:
    return {each.name: given[each.name] for each in op._schema.arguments if each.kwarg_only and each.name in given}


def _local_runner(call: Call, strategy: Strategy, written: list[int]) -> Runner:
    op, name = call.op, call.op.name()
    wanted = [strategy.inputs.get(id(each)) for each in call.tensors]
    given = (call.arguments if strategy.changes else call.given) | strategy.changes
    run = strategy.run or (lambda *local: call_with(op, template, named, local))
    template, named = _positional(op, given), _named(op, given)
    outputs = [(each, geometry_of(meta)) for each, meta in zip(strategy.outputs, call.outputs, strict=True)]
    is_view, is_single = op.is_view, isinstance(call.result, Tensor)
    may_copy, container = is_view and strategy.run is not None, type(call.result)
    # Any other `run` involves the other workers, or the tokens' positions.
    is_local = strategy.run is None or is_view or op is aten._unsafe_view.default
    is_local &= all(call.sharding(each) in (None, at) for each, at in zip(call.tensors, wanted, strict=True))

    def runner(tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        local = [local_part(each, sharding, name) for each, sharding in zip(tensors, wanted, strict=True)]
        if written:
            for at in written:
                tensors[at].memory.write()  # type: ignore[attr-defined]
            run(*local)
            if DISPATCHER.tape and is_local:
                DISPATCHER.tape.operation(op, tensors, args, kwargs, written, [tensors[at] for at in written])
            return tensors[written[0]] if is_single else tuple(tensors[at] for at in written) if outputs else None
        results, wrapped = run(*local), []
        if strategy.is_found_by_running:
            return ShardedTensor(results[0], results[1], outputs[0][1], Memory())
        for result, (sharding, geometry) in zip([results] if is_single else results, outputs, strict=True):
            memory = tensors[0].memory if is_view else Memory()  # type: ignore[attr-defined]
            if may_copy and result.numel() and not _shares_memory(result, local[0]):
                memory = Memory(memory)
            wrapped.append(ShardedTensor(result, sharding, geometry, memory) if sharding else result)
        if DISPATCHER.tape and is_local:
            DISPATCHER.tape.operation(op, tensors, args, kwargs, written, wrapped)
        return wrapped[0] if is_single else container(wrapped)

    return runner


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    if type(one) is ShardedTensor and type(other) is ShardedTensor:
        return one.memory is other.memory
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def _run_gathered(
    op: Any, written: list[int], tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    plain = [whole(each.gathered(op.name())) if type(each) is ShardedTensor else each for each in tensors]
    for at in written:
        target = tensors[at]
        if type(target) is not ShardedTensor:
            DISPATCHER.on_write_to_whole(target)
        elif target.memory.source:
            target.memory.write()
    result = call_with(op, args, kwargs, plain)
    for at in written:
        if type(target := tensors[at]) is ShardedTensor:
            if target.shape != plain[at].shape:
                raise ShardingError(f"{op.name()} changes a sharded tensor's shape in place")
            target.copy_(plain[at])
    first = tensors[0]

    def restored(output: Any) -> Any:
        if at := [at for at in written if plain[at] is output]:
            return tensors[at[0]]
        if op.is_view and type(first) is ShardedTensor:
            memory = first.memory if first.sharding is None else Memory(first.memory)
            return ShardedTensor(output, None, geometry_of(output), memory)
        return output

    return type(result)(map(restored, result)) if isinstance(result, list | tuple) else restored(result)


def shard(tensor: Tensor, sharding: Sharding, memory: Memory) -> ShardedTensor:
    """A whole tensor, or one that is sharded along an inner axis, as a sharded one. It may share the memory."""
    return ShardedTensor(sharding.partition.cut(tensor, sharding.dim), sharding, geometry_of(tensor), memory)
