"""Running a list of `KSampler` calls, side by side where the workers and the model allow."""

import copy
import functools
import itertools
import logging
from typing import Any

import nodes as comfy_nodes

from ..native.mirror.origins import home_of, is_foreign
from .denoise_loop import with_full_pipeline
from .fallback import WRAPPER
from .family_model import COMPILE_SETTINGS
from .jobs import FAST_ATTENTION
from .known_patches import chosen_kernel, is_chunked_feed_forward
from .patcher import ParallelPatcher
from .sampling_group import SamplingGroup

Inputs = dict[str, Any]
_OUR_KEYS = (FAST_ATTENTION, WRAPPER, "torch.compile")


def sample_each(samplings: list[Inputs]) -> list[Inputs]:
    """The latent that `KSampler` gives for each set of inputs."""
    results = []
    # ComfyUI keeps the latent's shape on the model while it samples.
    for _, alike in itertools.groupby(samplings, lambda each: (id(each["model"]), _shapes(each["latent_image"]))):
        results += _sample_alike(list(alike))
    return results


def _shapes(latent: Inputs) -> list[Any]:
    samples = latent["samples"]
    return [each.shape for each in (samples.unbind() if samples.is_nested else [samples])]


def _sample(inputs: Inputs) -> Inputs:
    return comfy_nodes.KSampler().sample(**inputs)[0]


def _sample_alike(samplings: list[Inputs]) -> list[Inputs]:
    model = samplings[0]["model"]
    if not isinstance(model, ParallelPatcher) or model.stock_way:
        return list(map(_sample, samplings))
    router, plan, results = model.router, model.router.engines.plan, []
    if hooks := _hooks(model):
        if plan.stages > 1 or min(len(samplings), plan.most_at_once) > 1:
            logging.info("Parallel DiT: the model has %s, so it takes one sampling and one step at a time.", hooks[0])
        return list(map(_sample, samplings))
    if plan.stages > 1:
        model = with_full_pipeline(model)
    tasks = [functools.partial(_sample, each | _own_controls(each) | {"model": model}) for each in samplings]
    size = plan.most_at_once
    for wave in (tasks[at : at + size] for at in range(0, len(tasks), size)):
        if len(wave) == 1:
            results.append(wave[0]())
            continue
        router.group = SamplingGroup(wave, model.load_device)
        try:
            results += router.group.run(router.run_each)
        finally:
            router.group = None
            model.cleanup()
    return results


def _own_controls(inputs: Inputs) -> Inputs:
    """The two prompts, with copies of their ControlNets. A sampling keeps state in those, and clears it as it ends."""

    @functools.cache
    def copied(control: Any) -> Any:
        if (own := copy.copy(control)) is not None:
            own.previous_controlnet = copied(control.previous_controlnet)
        return own

    return {
        name: [
            [text, extras | {"control": copied(extras["control"])} if "control" in extras else extras]
            for text, extras in inputs[name]
        ]
        for name in ("positive", "negative")
    }


def _hooks(model: ParallelPatcher) -> list[str]:
    """Name other nodes' per-step hooks. These may keep state, as APG's momentum does, or read the whole latent."""
    options = model.model_options
    inner = options.get("transformer_options", {})
    found = [name for name in options if name not in ("transformer_options", COMPILE_SETTINGS)]
    for table in (model.wrappers, model.callbacks, inner.get("wrappers", {}), inner.get("callbacks", {})):
        for name, keyed in table.items():
            found += [f"a {name} hook" for key, each in keyed.items() if each and key not in _OUR_KEYS]
    found += [f"a patch under {name}" for name, each in inner.items() if _has_pack_code(each)]
    inside = (name for name, each in model.object_patches.items() if not is_chunked_feed_forward(each))
    found += [f"an object patch on {name}" for name in inside if name.startswith("diffusion_model")]
    return found + (model.router.family.changes() if model.router.family else [])


def _has_pack_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_pack_code, value.values() if isinstance(value, dict) else value))
    return is_foreign(value) and not chosen_kernel(value) and "comfy_extras" not in str(home_of(value))
