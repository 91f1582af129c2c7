"""Recording what a block does to one worker's plain tensors, while it runs as usual."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from ..sharded_tensor.dispatcher import DISPATCHER, Role
from ..sharded_tensor.rules import aten, rule_for
from ..sharded_tensor.tensor import ShardedTensor, written_by
from .program import Graph, Layout, Slot, Step, leaves_of

# A tensor's methods that give its values or its memory to other code, with no operation that would be recorded.
_EXPOSING = frozenset(
    [
        "tolist",
        "numpy",
        "data_ptr",
        "untyped_storage",
        "storage",
        "__array__",
        "__dlpack__",
        "__repr__",
        "__format__",
        "__set__",
        "__reduce_ex__",
        "__deepcopy__",
    ]
)
_UNINITIALISED = frozenset(["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"])
_BY_ADDRESS = frozenset(["as_strided", "as_strided_", "set_", "resize_", "resize_as_"])
# These return what follows from a tensor's shape and dtype alone.
_SIZES = frozenset(
    [
        "size",
        "stride",
        "numel",
        "dim",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "result_type",
        "is_same_size",
    ]
)


class _Operations(TorchDispatchMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would import its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ShardedTensor in types:
            # Its rule then runs, and the operations on its local parts come here.
            return NotImplemented
        recorder, was_in_step = self._recorder, self._recorder.is_in_step
        # An operation that is written in Python may call any kernel.
        recorder.is_in_step = True
        try:
            result = op(*args, **kwargs or {})
        finally:
            recorder.is_in_step = was_in_step
        recorder.operation(op, args, kwargs or {}, result)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _EXPOSING:
            self._recorder.refuse(f"takes a tensor's values or memory, through {name}")
        return function(*args, **kwargs or {})


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: list[Step] = []
        self._memories: list[int] = []
        self._layouts: list[Layout | None] = []
        # By the address of a tensor's implementation, which the weak reference keeps from being used again.
        self._tensors: dict[int, tuple[Slot, object]] = {}
        self._modules: dict[nn.Module, Slot] = {}
        # The memories that no step has written yet.
        self._empty: set[int] = set()
        self._operations = _Operations(self)
        self.is_in_step = False
        # Why the steps would not do what the block does.
        self.refusal: str | None = None
        self.is_final = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        DISPATCHER.recorder = self
        try:
            with _Functions(self), self._operations:
                yield
        finally:
            DISPATCHER.recorder = None

    def close(self) -> None:
        """A tensor with a weak reference could not become a sharded one."""
        self._tensors.clear()

    def refuse(self, reason: str, is_lasting: bool = True) -> None:
        """Unless it `is_lasting`, the next such block is tried again."""
        if not self.is_in_step:
            self.refusal, self.is_final = self.refusal or reason, self.is_final and is_lasting

    def new_slot(self, value: Any, inputs: Sequence[Tensor] = ()) -> Slot:
        """`inputs` are those of the step that made it."""
        slot, is_tensor = Slot(len(self._memories)), isinstance(value, Tensor)
        with torch._C.DisableTorchFunction():
            base = next((each for each in inputs if is_tensor and torch._C._is_alias_of(each, value)), None)  # type: ignore[attr-defined]
            self._memories.append(slot if base is None else self._memories[self.slot_of(base)])
            self._layouts.append(Layout.of(value) if is_tensor else None)
            if is_tensor:
                self._tensors[value._cdata] = slot, torch._C._WeakTensorRef(value)  # type: ignore[attr-defined]
        if isinstance(value, nn.Module):
            self._modules[value] = slot
        return slot

    def slot_of(self, tensor: Tensor) -> Slot:
        if found := self._tensors.get(tensor._cdata):
            return found[0]
        self.refuse("uses a tensor that neither it nor its arguments hold")
        return self.new_slot(tensor)

    def graph(self, kept: Collection[int]) -> Graph:
        self._require_written(kept)
        return Graph(self._steps, self._memories, self._layouts, kept)

    def step(self, role: Role, function: Callable[..., Any], *args: Any) -> Any:
        if self.is_in_step:
            return function(*args)
        is_on_top, self.is_in_step = _get_current_dispatch_mode() is self._operations, True
        try:
            with _pop_mode_temporarily() if is_on_top else nullcontext():
                result = function(*args)
        finally:
            self.is_in_step = False
        if not self.refusal and not (role is Role.LOOKUP and type(result) is bool):
            with torch._C.DisableTorchFunction():
                self._add(Step(role, function, ()), args, {}, result, ())
        return result

    def operation(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if self.refusal or self.is_in_step or op is aten.detach_.default:
            return
        with torch._C.DisableTorchFunction():
            tensors, name = _tensors_in([args, list(kwargs.values())]), op.overloadpacket.__name__
            results = _tensors_in([result])
            if any(each.is_meta for each in (*tensors, *results)):
                # A rule is being chosen.
                return
            if op is aten.lift_fresh.default:
                return self._add(Step(Role.LOOKUP, result.clone().clone, ()), (), {}, result, ())
            if reason := self._hindrance(op, args, kwargs, tensors, result):
                return self.refuse(reason)
            written = written_by(op, tuple(args), kwargs)
            if written or not (results and all(any(each is given for given in tensors) for each in results)):
                self._add(Step(Role.OPERATION, op, ()), args, kwargs, result, written, name in _UNINITIALISED)

    def _hindrance(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor], result: Any) -> str | None:
        name, results = op.overloadpacket.__name__, leaves_of(result)
        if any(each is not None and not isinstance(each, Tensor) for each in results):
            return f"reads a tensor's values, through {name}" if tensors and name not in _SIZES else None
        if name in _BY_ADDRESS or torch.Tag.inplace_view in op.tags:
            return f"changes how a tensor lies in memory, through {name}"
        if torch.is_autocast_enabled(self._device.type):
            return "computes under autocast"
        if len({each.device for each in (*tensors, *results) if each is not None and each.ndim}) > 1:
            return "copies between devices"
        if any(hasattr(each, "__tensor_flatten__") for each in tensors):
            return "computes with a quantised weight outside its layer"
        may_vary = rule_for(op) is None or op is aten.where.default or torch.Tag.dynamic_output_shape in op.tags
        if tensors and op.namespace == "aten" and not op.is_view and may_vary:
            return None if _runs_on_meta(op, args, kwargs) else f"makes a size that depends on values, through {name}"
        return None

    def _add(
        self, step: Step, args: Any, kwargs: Any, result: Any, written: Sequence[int], is_empty: bool = False
    ) -> None:
        tensors = _tensors_in([args, list(kwargs.values())])
        step.args, step.kwargs = self._template(args), {name: self._template(each) for name, each in kwargs.items()}
        step.writes, first = [self.slot_of(tensors[at]) for at in written], len(self._memories)

        def output(value: Any) -> int | None:
            is_new = isinstance(value, Tensor) and not any(value is tensors[at] for at in written)
            return int(self.new_slot(value, tensors)) if is_new else None

        if isinstance(result, Tensor):
            step.outputs = () if (slot := output(result)) is None else slot
        elif result is not None:
            step.outputs = list(map(output, leaves_of(result)))
        is_operation = step.role is Role.OPERATION
        step.is_view = is_operation and not written and all(self._memories[each] < first for each in step.results)
        if is_empty:
            self._empty.update(step.results if result.numel() else ())
        elif not step.is_view:
            self._empty -= {self._memories[each] for each in step.writes}
            self._require_written(() if is_operation and _takes_only_sizes(step.function) else step.inputs)
        if step.results or step.writes or not is_operation:
            self._steps.append(step)

    def _require_written(self, slots: Collection[int]) -> None:
        if any(self._memories[each] in self._empty for each in slots):
            self.refuse("has a tensor filled by a kernel that torch does not see")

    def _template(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.slot_of(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._template, value))
        return self._modules.get(value, value) if isinstance(value, nn.Module) else value


def _runs_on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda each: torch.device("meta"), (args, kwargs))
    try:
        op(*args, **kwargs)
    except RuntimeError:
        return False
    return True


def _takes_only_sizes(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for each in values:
        found += [each] if isinstance(each, Tensor) else _tensors_in(each) if isinstance(each, list | tuple) else ()
    return found
