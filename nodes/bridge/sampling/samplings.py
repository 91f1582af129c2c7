"""Running a list of sampler calls, side by side where the workers and the model allow."""

import copy
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import nodes as comfy_nodes
from torch import Tensor

from ...native.client import SharedStateError
from ...native.mirror.origins import home_of, is_foreign
from ..jobs import FAST_ATTENTION
from ..model.engine_model import COMPILE_SETTINGS
from ..model.fallback import WRAPPER
from ..model.known_patches import chosen_kernel, is_chunked_feed_forward
from ..model.patcher import ParallelPatcher
from .sampling_group import SamplingGroup
from .variations import Inputs

_OUR_KEYS = (FAST_ATTENTION, WRAPPER, "torch.compile")
_ONE_AT_A_TIME = "Parallel DiT: the model has %s, so it takes one sampling at a time."


class Sampling(Protocol):
    """One call of a stock sampler node."""

    @property
    def inputs(self) -> Inputs: ...

    @property
    def model(self) -> Any: ...

    def hindrance(self) -> str | None:
        """What, besides the model's hooks, may keep state that samplings in step would share."""

    def run(self, model: Any = None) -> Any:
        """The node's result. Given a `model`, it samples that, and shares no state with another sampling."""


@dataclass(frozen=True)
class KSampling:
    inputs: Inputs

    @property
    def model(self) -> Any:
        return self.inputs["model"]

    def hindrance(self) -> None:
        return None

    def run(self, model: Any = None) -> Inputs:
        inputs, copied = self.inputs, own_controls()
        if model is not None:
            prompts = {name: [[text, copied(each)] for text, each in inputs[name]] for name in ("positive", "negative")}
            inputs = inputs | prompts | {"model": model}
        return comfy_nodes.KSampler().sample(**inputs)[0]


def sample_each(samplings: Sequence[Sampling]) -> list[Any]:
    def likeness(each: Sampling) -> object:
        # ComfyUI keeps the latent's shape on the model while it samples.
        shapes = [stream.shape for stream in streams_of(each.inputs["latent_image"]["samples"])]
        return id(each.model), shapes, each.hindrance()

    return [result for _, alike in itertools.groupby(samplings, likeness) for result in _sample_alike(list(alike))]


def streams_of(samples: Any) -> Sequence[Tensor]:
    return samples.unbind() if samples.is_nested else [samples]


def _sample_alike(samplings: list[Sampling]) -> list[Any]:
    model = samplings[0].model
    if not isinstance(model, ParallelPatcher) or model.stock_way:
        return [each.run() for each in samplings]
    router, plan, results = model.router, model.router.loaded.plan, []
    if hindrance := samplings[0].hindrance() or next(iter(_hooks(model)), None):
        if min(len(samplings), plan.most_at_once) > 1:
            logging.info(_ONE_AT_A_TIME, hindrance)
        return [each.run() for each in samplings]
    tasks = [functools.partial(each.run, model) for each in samplings]
    size = plan.most_at_once
    for wave in (tasks[at : at + size] for at in range(0, len(tasks), size)):
        if len(wave) == 1:
            results.append(wave[0]())
            continue
        router.group = SamplingGroup(wave, model.load_device)
        try:
            results += router.group.run(router.run_each)
        except SharedStateError:
            logging.info(_ONE_AT_A_TIME, "code that keeps state, or that has yet to be checked against stock")
            break
        finally:
            router.group = None
            model.cleanup()
    return results + [each.run() for each in samplings[len(results) :]]


def own_controls() -> Callable[[Inputs], Inputs]:
    """Copies the ControlNets in a prompt's extras. A sampling keeps state in those, and clears it at its end."""

    @functools.cache
    def copied(control: Any) -> Any:
        if (own := copy.copy(control)) is not None:
            own.previous_controlnet = copied(control.previous_controlnet)
        return own

    return lambda extras: extras | {"control": copied(extras["control"])} if "control" in extras else extras


def _hooks(model: ParallelPatcher) -> list[str]:
    """Name other nodes' per-step hooks. These may keep state, as APG's momentum does, or read the whole latent."""
    options = model.model_options
    inner = options.get("transformer_options", {})
    found = [name for name in options if name not in ("transformer_options", COMPILE_SETTINGS)]
    for table in (model.wrappers, model.callbacks, inner.get("wrappers", {}), inner.get("callbacks", {})):
        for name, keyed in table.items():
            found += [f"a {name} hook" for key, each in keyed.items() if each and key not in _OUR_KEYS]
    found += [f"a patch under {name}" for name, each in inner.items() if has_pack_code(each)]
    inside = (name for name, each in model.object_patches.items() if not is_chunked_feed_forward(each))
    found += [f"an object patch on {name}" for name in inside if name.startswith("diffusion_model")]
    found += [f"an object patch on {name}" for name, each in model.object_patches.items() if _is_pack_function(each)]
    # What these two have runs in this process, where no worker sees that it keeps state.
    for module in (model.model, model.model.diffusion_model):
        found += ["a forward hook"] * bool(module._forward_hooks or module._forward_pre_hooks)
        found += [f"a replaced {name}" for name, each in vars(module).items() if _is_pack_function(each)]
    return found


def _is_pack_function(value: Any) -> bool:
    is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
    return is_function and has_pack_code(value) and not is_chunked_feed_forward(value)


def has_pack_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(has_pack_code, value.values() if isinstance(value, dict) else value))
    return is_foreign(value) and not chosen_kernel(value) and "comfy_extras" not in str(home_of(value))
