"""Computing a fused layer's outputs in parts, so that its values can travel while its other parts are computed."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..sharded_tensor.dispatcher import Role
from ..sharded_tensor.own_heads import is_plain_product
from ..sharded_tensor.partition import FEWEST_TOKENS
from .program import Graph, Slot, Step


class Parts:
    """Cuts layers of a graph. Each part counts as a memory of its own in `memories`, and in no other pass."""

    def __init__(self, graph: Graph) -> None:
        self.graph = replace(graph, memories=[*graph.memories], layouts=[*graph.layouts])
        self.memories = [*graph.memories]
        self._used = {*graph.kept, *(slot for step in graph.steps if not step.is_view for slot in step.inputs)}

    def of(self, step: Step) -> list[Step]:
        """Steps that do the same. There are several if it is a layer of many tokens whose columns are used apart."""
        if step.role is not Role.LAYER or len(step.args) != 2 or not isinstance(out := step.outputs, int):
            return [step]
        columns = {slot: self._columns(slot, out) for slot in self._used if self.graph.memories[slot] == out}
        starts = {each.start for each in columns.values()}
        edges = sorted(at for at in starts if at and not any(at in each[1:] for each in columns.values()))
        if not edges or math.prod(self.graph.layout(out).shape[:-1]) < FEWEST_TOKENS:
            return [step]
        product = self._new_slot()
        steps = [
            Step(Role.LOOKUP, _Product, (step.function, *step.args), outputs=int(product)),
            Step(Role.LOOKUP, operator.attrgetter("out"), (product,), outputs=out),
        ]
        for start, stop in itertools.pairwise([0, *edges, self.graph.layout(out).shape[-1]]):
            part, arguments = self._new_slot(), (product, step.args[1], start, stop)
            steps.append(Step(Role.LAYER, _Product.compute, arguments, writes=[part]))
            for slot in (slot for slot, each in columns.items() if start <= each.start < stop):
                self.memories[slot] = part
        return steps

    def _new_slot(self) -> Slot:
        slot = Slot(len(self.memories))
        self.memories.append(slot)
        self.graph.memories.append(slot)
        self.graph.layouts.append(None)
        return slot

    def _columns(self, view: int, base: int) -> range:
        """Those of the base that the view may reach."""
        own, whole = self.graph.layout(view), self.graph.layout(base)
        width, dims = whole.shape[-1], list(zip(own.shape, own.strides, strict=True))
        start = (own.offset - whole.offset) % width
        stop = start + 1 + sum((size - 1) * step for size, step in dims if step % width)
        is_by_row = torch.empty(whole.shape, device="meta").stride() == whole.strides and own.kind == whole.kind
        return range(start, stop) if is_by_row and stop <= width and all(own.shape) else range(width)


class _Product(TorchFunctionMode):
    """Calls the layer, which casts its weight and adds its LoRAs, and leaves its matrix product for later.

    A layer that does anything else, such as calling a quantised kernel, computes all its outputs at once.
    """

    def __init__(self, call: Callable[[nn.Module, Tensor], Tensor], layer: nn.Module, x: Tensor) -> None:
        super().__init__()
        # The weight and the bias, once the product has been put off.
        self._weights: Any = None
        self._x: Tensor | None = x
        with self:
            self.out = call(layer, x)
        self._x = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._weights and self._x is not None:
            self.compute(self._x, 0, self.out.shape[-1])
        if self._weights or func is Tensor.copy_:
            # A weight from another device may be put in a buffer that the next layer uses again.
            self._weights = self._x = None
        if not is_plain_product(func, args, kwargs) or (x := self._x) is None or args[0] is not x:
            return func(*args, **kwargs or {})
        self._weights, self.out = (*args, None)[1:3], x.new_empty((*x.shape[:-1], len(args[1])))
        return self.out

    def compute(self, x: Tensor, start: int, stop: int) -> None:
        if not self._weights:
            return
        with torch._C.DisableTorchFunctionSubclass():
            (weight, bias), rows = self._weights, x.reshape(-1, x.shape[-1])
            out = self.out.view(len(rows), len(weight))[:, start:stop]
            if bias is None:
                torch.mm(rows, weight[start:stop].T, out=out)
            else:
                torch.addmm(bias[start:stop], rows, weight[start:stop].T, out=out)
