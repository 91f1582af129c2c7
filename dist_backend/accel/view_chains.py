"""Taking each view of a recorded block in one step, straight from the tensor that has the memory."""

from dataclasses import replace

from torch import Tensor

from ..sharded_tensor.dispatcher import Role
from .program import Graph, Layout, Slot, Step, with_strides


def with_direct_views(graph: Graph) -> Graph:
    """A view is made only where a step that is no view uses it."""
    steps: list[Step] = []
    # By a view's slot, the slot of its base.
    bases: dict[int, Slot] = {}

    def make(slots: list[int]) -> None:
        for slot in map(int, slots):
            if (base := bases.pop(slot, None)) is not None:
                steps.append(
                    Step(Role.OPERATION, _view, (base, *_geometry(graph, base, slot)), outputs=slot, is_view=True)
                )

    written = graph.written
    for step in graph.steps:
        source = step.inputs[0] if step.is_view and len(step.inputs) == 1 else None
        is_only_read = source is not None and graph.memories[source] not in written
        if source is not None and is_only_read and all(_is_plain_view(graph, source, each) for each in step.results):
            bases |= dict.fromkeys(step.results, bases.get(source, source))
        else:
            make([*step.inputs])
            steps.append(step)
    make([*graph.kept])
    return replace(graph, steps=steps)


def _is_plain_view(graph: Graph, source: int, view: int) -> bool:
    return graph.layout(source).kind == graph.layout(view).kind and 0 not in graph.layout(source).shape


def _geometry(graph: Graph, base: int, view: int) -> tuple[Layout, Layout | None]:
    old, new = graph.layout(base), graph.layout(view)
    return old, None if new == old else new._replace(offset=new.offset - old.offset)


def _view(base: Tensor, expected: Layout, view: Layout | None) -> Tensor:
    # A kernel may lay its result out in another way than it did for the recording.
    base = with_strides(base, expected.strides)
    return base if view is None else base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)
