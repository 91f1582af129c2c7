"""Compiling a recorded block: each stretch of torch's own operations between its layers and attentions.

Layers and attentions stay outside, so no format, LoRA or placement is part of what is compiled. Sizes are inputs, so
another size compiles once more at most.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ..sharded_tensor.dispatcher import Role
from .program import Graph, Slot, Step, filled, with_strides

# Takes a key for a graph, and the graph. Gives a function of the graph's inputs.
Compile = Callable[[Hashable, fx.GraphModule], Callable[..., Sequence[Tensor]]]
# With fewer operations that compute, there is nothing to fuse.
_FEWEST = 2


def with_compiled_segments(graph: Graph, compile: Compile) -> Graph:
    groups = [list(steps) for _, steps in itertools.groupby(graph.steps, _is_fusible)]
    compiled: list[Step] = []
    needed = set(graph.kept)
    for steps in reversed(groups):
        is_worth_it = _is_fusible(steps[0]) and sum(not each.is_view for each in steps) >= _FEWEST
        compiled[:0] = _compiled(graph, steps, needed, compile) if is_worth_it else steps
        needed.update(slot for each in steps for slot in each.inputs)
    return replace(graph, steps=compiled)


def _is_fusible(step: Step) -> bool:
    """Compiled code would draw other random numbers, and choose its own attention kernel."""
    op: Any = step.function
    return step.role is Role.OPERATION and op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags


def _compiled(graph: Graph, steps: list[Step], needed: set[int], compile: Compile) -> list[Step]:
    # Views that are used later are taken again afterwards, so that they stay views.
    views, needed = list[Step](), set(needed)
    for step in reversed(steps):
        if step.is_view and not needed.isdisjoint(step.results):
            views.insert(0, step)
            needed.update(step.inputs)
    made = {slot for each in steps for slot in each.results}
    outputs = [slot for each in steps if not each.is_view for slot in each.results if slot in needed]
    inputs = list(dict.fromkeys(slot for each in steps for slot in each.inputs if slot not in made))
    memories = [graph.memories[each] for each in inputs]
    if any(memories.count(graph.memories[slot]) > 1 for each in steps for slot in each.writes):
        # Inductor cannot write to one of several inputs that share their memory.
        return steps
    module, sizes = _as_module(steps, inputs, outputs)
    run = functools.partial(_run, compile(module.code, module), [graph.layout(each).strides for each in outputs])
    writes = [slot for each in steps for slot in each.writes]
    return [Step(Role.OPERATION, run, (*inputs, *sizes), outputs=outputs, writes=writes), *views]


def _run(function: Callable[..., Sequence[Tensor]], strides: Sequence[Any], *inputs: Any) -> list[Tensor]:
    return list(map(with_strides, function(*inputs), strides))


def _as_module(steps: Sequence[Step], inputs: Sequence[Slot], outputs: Sequence[int]) -> tuple[Any, list[int]]:
    """Also returns the sizes that it takes after its tensors."""
    graph, sizes = fx.Graph(), list[int]()
    nodes: dict[int, fx.Node] = {slot: graph.placeholder(f"tensor_{at}") for at, slot in enumerate(inputs)}
    start = graph.output(None)

    def size(value: Any) -> Any:
        if type(value) in (list, tuple):
            return list(map(size, value))
        if type(value) is not int or value < 0:
            return value
        sizes.append(value)
        with graph.inserting_before(start):
            return graph.placeholder(f"size_{len(sizes)}")

    for step in steps:
        op: Any = step.function
        given = zip(op._schema.arguments, filled(step.args, nodes.__getitem__), strict=False)
        args = tuple(size(each) if _is_size(formal) else each for formal, each in given)
        node = graph.call_function(
            op, args, {name: filled(each, nodes.__getitem__) for name, each in step.kwargs.items()}
        )
        if isinstance(step.outputs, int):
            nodes[step.outputs] = node
        else:
            kept = ((at, slot) for at, slot in enumerate(step.outputs) if slot is not None)
            nodes |= {slot: graph.call_function(operator.getitem, (node, at)) for at, slot in kept}
    graph.erase_node(start)
    graph.output([nodes[each] for each in outputs])
    return fx.GraphModule(torch.nn.Module(), graph), sizes


def _is_size(formal: Any) -> bool:
    return "SymInt" in str(formal.real_type) and formal.name not in ("normalized_shape", "step")
