"""Moving the start of an attention's exchange up to where each of its queries, keys and values is ready."""

from dataclasses import replace

from ..sharded_tensor.attention import Exchange
from ..sharded_tensor.dispatcher import Role
from .program import Graph, Step


def with_early_sends(graph: Graph) -> Graph:
    steps: list[Step] = []
    for step in graph.steps:
        if isinstance(exchange := step.function, Exchange):
            first = next((len(steps) - at for at, each in enumerate(steps[::-1]) if each.role is Role.EXCHANGE), 0)
            for index in exchange.early:
                send = Step(Role.EXCHANGE, exchange.send_early, (index, step.args[index]))
                steps[first:] = _with_send(graph, steps[first:], send)
        steps.append(step)
    return replace(graph, steps=steps)


def _with_send(graph: Graph, steps: list[Step], send: Step) -> list[Step]:
    """It goes in only where a layer is computed while the tensor travels."""
    wanted, memory = {*send.inputs}, graph.memories[send.inputs[0]]
    views: list[Step] = []
    others: list[Step] = []
    while steps:
        step = steps[-1]
        is_source = not wanted.isdisjoint(step.results)
        if (is_source and not step.is_view) or any(graph.memories[each] == memory for each in step.writes):
            break
        wanted.update(step.inputs if is_source else ())
        (views if is_source else others).insert(0, step)
        steps = steps[:-1]
    return [*steps, *views, *[send] * any(each.role is Role.LAYER for each in others), *others]


def order_of_exchanges(graph: Graph) -> list[int]:
    """What every worker's graph must agree in: for each exchange, which tensor it sends early, or -1."""
    exchanges = (each for each in graph.steps if each.role is Role.EXCHANGE)
    return [each.args[0] if type(each.args[0]) is int else -1 for each in exchanges]
