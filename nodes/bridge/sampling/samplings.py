"""Running a list of sampler calls, side by side where the workers and the model allow."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import nodes as comfy_nodes
from torch import Tensor

from ...native.client import SharedStateError
from ..model.hooks import hooks_of
from ..model.patcher import ParallelPatcher
from .sampling_group import Member, SamplingGroup
from .variations import Inputs

_ONE_AT_A_TIME = "Parallel DiT: the model has %s, so it takes one sampling at a time."


class Sampling(Protocol):
    """One call of a stock sampler node."""

    @property
    def inputs(self) -> Inputs: ...

    @property
    def model(self) -> Any: ...

    @property
    def steps(self) -> tuple[int, bool]:
        """Its steps, and whether CFG is off. Samplings that are equal in this take about as long."""

    def hindrance(self) -> str | None:
        """What, besides the model's hooks, may keep state that samplings in step would share."""

    def run(self, model: Any = None) -> Any:
        """The node's result. Given a `model`, it samples that, and shares no state with another sampling."""


@dataclass(frozen=True)
class KSampling:
    inputs: Inputs
    node: str = "KSampler"

    @property
    def model(self) -> Any:
        return self.inputs["model"]

    @property
    def steps(self) -> tuple[int, bool]:
        steps: int = self.inputs["steps"]
        end = min(steps, self.inputs.get("end_at_step", steps))
        return end - self.inputs.get("start_at_step", 0), self.inputs["cfg"] == 1

    def hindrance(self) -> None:
        return None

    def run(self, model: Any = None) -> Inputs:
        inputs, copied = self.inputs, own_controls()
        if model is not None:
            prompts = {name: [[text, copied(each)] for text, each in inputs[name]] for name in ("positive", "negative")}
            inputs = inputs | prompts | {"model": model}
        return getattr(comfy_nodes, self.node)().sample(**inputs)[0]


def sample_each(samplings: Sequence[Sampling]) -> list[Any]:
    return [result for _, alike in itertools.groupby(samplings, likeness) for result in _sample_alike(list(alike))]


def likeness(sampling: Sampling) -> object:
    """Only samplings that are equal in this can run side by side."""
    # ComfyUI keeps the latent's shape on the model while it samples.
    return id(sampling.model), shapes_of(sampling), sampling.hindrance()


def shapes_of(sampling: Sampling) -> list[object]:
    return [stream.shape for stream in streams_of(sampling.inputs["latent_image"]["samples"])]


def streams_of(samples: Any) -> Sequence[Tensor]:
    return samples.unbind() if samples.is_nested else [samples]


def is_on_workers(model: Any) -> bool:
    return isinstance(model, ParallelPatcher) and not model.stock_way


def hindrance_of(sampling: Sampling) -> str | None:
    return sampling.hindrance() or next(iter(hooks_of(sampling.model)), None)


def run_together(model: Any, members: Sequence[Member], width: int) -> None:
    """Raises `SharedStateError` if those that have not ended have to run one after another."""
    router = model.router
    router.group = SamplingGroup(members, router, width)
    try:
        router.group.run()
    finally:
        router.group = None
        model.cleanup()


def _sample_alike(samplings: list[Sampling]) -> list[Any]:
    model = samplings[0].model
    if not is_on_workers(model):
        return [each.run() for each in samplings]
    if (width := min(len(samplings), model.router.client.plan.most_at_once)) == 1:
        return [each.run() if hindrance_of(each) else each.run(model) for each in samplings]
    if hindrance := hindrance_of(samplings[0]):
        logging.info(_ONE_AT_A_TIME, hindrance)
        return [each.run() for each in samplings]
    members = [Member(functools.partial(each.run, model), model.load_device) for each in samplings]
    try:
        run_together(model, members, width)
    except SharedStateError:
        logging.info(_ONE_AT_A_TIME, "code that keeps state, or that has yet to be checked against stock")
    results = [each.value for each in itertools.takewhile(lambda each: each.has_succeeded, members)]
    return results + [each.run() for each in samplings[len(results) :]]


def own_controls() -> Callable[[Inputs], Inputs]:
    """Copies the ControlNets in a prompt's extras. A sampling keeps state in those, and clears it at its end."""

    @functools.cache
    def copied(control: Any) -> Any:
        if (own := copy.copy(control)) is not None:
            own.previous_controlnet = copied(control.previous_controlnet)
        return own

    return lambda extras: extras | {"control": copied(extras["control"])} if "control" in extras else extras
