"""Running a list of `KSampler` calls, side by side where the workers and the model allow."""

import copy
import functools
import itertools
import logging
from typing import Any

import nodes as comfy_nodes

from .denoise_loop import with_full_pipeline
from .jobs import FAST_ATTENTION
from .patcher import COMPILE_SETTINGS, RemotePatcher
from .sampling_group import SamplingGroup

Inputs = dict[str, Any]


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
    if not isinstance(model, RemotePatcher):
        return list(map(_sample, samplings))
    remote, results = model.remote, []
    if hooks := _hooks(model):
        if remote.plan.stages > 1 or min(len(samplings), remote.plan.most_at_once) > 1:
            logging.info("Parallel DiT: the model has %s, so it takes one sampling and one step at a time.", hooks[0])
        return list(map(_sample, samplings))
    if remote.plan.stages > 1:
        model = with_full_pipeline(model)
    tasks = [functools.partial(_sample, each | _own_controls(each) | {"model": model}) for each in samplings]
    size = remote.plan.most_at_once
    for wave in (tasks[at : at + size] for at in range(0, len(tasks), size)):
        if len(wave) == 1:
            results.append(wave[0]())
            continue
        remote.group = SamplingGroup(wave, model.load_device)
        try:
            results += remote.group.run(remote.run_each)
        finally:
            remote.group = None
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


def _hooks(model: RemotePatcher) -> list[str]:
    """Name other nodes' per-step hooks. These may keep state, as APG's momentum does, or read the whole latent."""
    options = model.model_options
    inner = options.get("transformer_options", {})
    found = [name for name in options if name not in ("transformer_options", COMPILE_SETTINGS)]
    for table in (model.wrappers, model.callbacks, inner.get("wrappers", {}), inner.get("callbacks", {})):
        for name, keyed in table.items():
            found += [f"a {name} hook" for key, each in keyed.items() if each and key != FAST_ATTENTION]
    return found
