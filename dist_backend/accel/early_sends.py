"""Computing an attention's values, keys and queries first, so that each travels while the block's other layers run."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..sharded_tensor.attention import Exchange
from ..sharded_tensor.dispatcher import Role
from ..utils.shares import is_small
from .fused_layers import Parts
from .program import Graph, Step


def with_early_sends(graph: Graph) -> Graph:
    steps, parts = list[Step](), Parts(graph)
    for step in graph.steps:
        if isinstance(exchange := step.function, Exchange):
            first = next((len(steps) - at for at, each in enumerate(steps[::-1]) if each.role is Role.EXCHANGE), 0)
            steps, others = steps[:first], steps[first:]
            values = graph.layout(step.args[2])
            if exchange.early and not is_small(values.shape.numel() * values.kind[0].itemsize):
                others = [part for each in others for part in parts.of(each)]
            # The values come first, since they have no norm or rope to wait for.
            for index in reversed(exchange.early):
                send = Step(Role.EXCHANGE, exchange.send_early, (index, step.args[index]))
                sources, others = _sources_of(parts.memories, send, others)
                steps += sources + [send] * any(each.role is Role.LAYER for each in others)
            steps += others
        steps.append(step)
    return replace(parts.graph, steps=steps)


def _sources_of(memories: Sequence[int], last: Step, steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """Those of the `steps` that have to run before `last`, and those that may as well run after it."""
    sources, others = list[Step](), list[Step]()
    wanted: set[int] = {*last.inputs}
    used, written, keeps_order = {memories[each] for each in wanted}, set[int](), False
    for step in reversed(steps):
        reads, writes = ({memories[each] for each in slots} for slots in (step.inputs, step.writes))
        if wanted & {*step.results} or writes & used or reads & written or (keeps_order and _has_state(step)):
            sources.append(step)
            wanted, used, written = wanted | {*step.inputs}, used | reads, written | writes
            keeps_order |= _has_state(step)
        else:
            others.append(step)
    return sources[::-1], others[::-1]


def _has_state(step: Step) -> bool:
    return step.role is Role.KERNEL or torch.Tag.nondeterministic_seeded in getattr(step.function, "tags", ())


def order_of_exchanges(graph: Graph) -> list[int]:
    """What every worker's graph must agree in: for each exchange, which tensor it sends early, or -1."""
    exchanges = (each for each in graph.steps if each.role is Role.EXCHANGE)
    return [each.args[0] if each.args and type(each.args[0]) is int else -1 for each in exchanges]
