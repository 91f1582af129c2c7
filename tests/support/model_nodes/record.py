"""The description of one use of a stock node, and how it is added to a workflow."""

import functools
from dataclasses import dataclass, field
from urllib.parse import quote

from .. import architectures
from ..cases import TOLERANCE
from ..workflow import Workflow


@dataclass(frozen=True)
class Use:
    # One of `CASES` or `ARCHITECTURES` by name, a `Case`, or a function of the server and config that gives a workflow.
    model: object
    # The inputs that are not left at their defaults. A function is called with the workflow, for a file or a link.
    inputs: dict = field(default_factory=dict)
    # Changes to the KSampler's inputs, or a function that adds another sampler to the workflow.
    sampling: object = field(default_factory=dict)
    # Whether the node changes what stock ComfyUI samples.
    has_effect: bool = True
    # Whether the workers must run it.
    is_parallel: bool = True
    tolerance: float = TOLERANCE

    def workflow(self, server, config):
        if callable(self.model):
            return self.model(server, config)
        if isinstance(self.model, str) and self.model in architectures.ARCHITECTURES:
            return architectures.flow(server, self.model, config)
        return Workflow(server, self.model, config)

    def sample(self, flow):
        self.sampling(flow) if callable(self.sampling) else flow.sample(**({"steps": 2} | self.sampling))
        return flow.run()


@functools.cache
def schema(server, class_type):
    return server.request(f"/object_info/{quote(class_type)}")[class_type]


def defaults(server, class_type):
    """The values that the editor gives a new node's widgets."""
    values = {}
    for name, (kind, *more) in schema(server, class_type)["input"]["required"].items():
        options = more[0] if more else {}
        choices = kind if isinstance(kind, list) else options.get("options")
        if "default" in options or choices:
            values[name] = options["default"] if "default" in options else choices[0]
    return values


def add_node(flow, class_type, **inputs):
    """Puts the node between the workflow's model and prompts and its sampler."""
    description = schema(flow.server, class_type)
    links = {"model": flow.model, "model1": flow.model, "positive": flow.positive, "negative": flow.negative}
    links = {name: link for name, link in links.items() if name in description["input"]["required"]}
    inputs = {name: value(flow) if callable(value) else value for name, value in inputs.items()}
    node, _ = flow.add(class_type, **(defaults(flow.server, class_type) | links | inputs))
    targets = {"MODEL": ["model"], "CONDITIONING": ["positive", "negative"]}
    for index, kind in enumerate(description["output"]):
        if targets.get(kind):
            setattr(flow, targets[kind].pop(0), [node, index])
    return flow
