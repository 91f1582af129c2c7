"""Handing a whole sampling to the workers, which is how PipeFusion's stages stay full between steps.

No sampler is rewritten. ComfyUI's own is run on unit vectors, which reveals the weighted sum of each step.
"""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import comfy.model_sampling
import torch
from torch import Tensor

from ....dist_backend.errors import UnsupportedError
from ....dist_backend.pool import DenoiseLoop, Job, LoopForward
from ..jobs import step_of
from ..model.patcher import ParallelPatcher
from ..model.router import Router
from ..remote import RemoteModel

# The samplers whose steps are fixed weighted sums of earlier latents and predictions, with no added noise.
_LINEAR = ("euler", "heun", "dpm_2", "lms", "dpmpp_2m", "ipndm", "deis", "res_multistep", "unipc", "unipc_bh2")
# Conditioning keys that limit a prompt to some cells or steps, or that need this process at every step.
_PARTIAL = ("area", "mask", "start_percent", "end_percent", "control")
# The workers keep every step's latent, and the table of sums grows with the square of the steps.
_HISTORY_BYTES = 2**30
_MOST_STEPS = 200


def with_full_pipeline(model: ParallelPatcher) -> ParallelPatcher:
    model = model.clone()
    model.add_wrapper("sampler_sample", functools.partial(_sample, model.router))
    return model


def _sample(router: Router, executor: Any, guider: Any, *arguments: Any) -> Tensor:
    sampler = copy.copy(executor.class_obj)
    sampler.sampler_function = functools.partial(_on_workers, router, guider, sampler.sampler_function)
    return sampler.sample(guider, *arguments)


def _on_workers(
    router: Router,
    guider: Any,
    stock: Callable[..., Tensor],
    model: Any,
    x: Tensor,
    sigmas: Tensor,
    **options: Any,
) -> Tensor:
    calls = None
    if router.family and _suits(guider, stock, x, sigmas, options["extra_args"]):
        remote = router.family.remote
        asked, mix = _probe(stock, model, sigmas, options)
        calls = _record(remote, guider, lambda sigma: model(x, sigma.expand(len(x)), **options["extra_args"]), asked)
    if calls is None:
        return stock(model, x, sigmas, **options)

    def on_step(step: int, denoised: Tensor) -> None:
        denoised = denoised.to(x.device)
        options["callback"]({"i": step, "denoised": denoised, "x": denoised})

    steps = [step_of(sigma, sigmas) for sigma in asked]
    return router.run(DenoiseLoop(x, [float(sigma) for sigma in asked], steps, mix, calls, on_step)).to(x.device)


def _suits(guider: Any, stock: Callable[..., Tensor], x: Tensor, sigmas: Tensor, extra_args: dict[str, Any]) -> bool:
    prompts = list(guider.conds.values())
    return (
        stock.__name__.removeprefix("sample_") in _LINEAR
        and isinstance(guider.inner_model.model_sampling, comfy.model_sampling.CONST)
        and extra_args.get("denoise_mask") is None
        # Video and audio together arrive as one flat tensor.
        and x.ndim > 3
        and len(sigmas) - 1 <= _MOST_STEPS
        and 2 * len(sigmas) * x.nbytes < _HISTORY_BYTES
        and all(len(each) == 1 and each[0].get("strength", 1) and not set(_PARTIAL) & set(each[0]) for each in prompts)
    )


def _probe(
    stock: Callable[..., Tensor], model: Any, sigmas: Tensor, options: dict[str, Any]
) -> tuple[list[Tensor], list[list[float]]]:
    """The noise levels that the sampler asks the model about, and its table of sums."""
    asked: list[Tensor] = []
    rows: list[Tensor] = []

    def unit(number: int) -> Tensor:
        return (torch.arange(2 * len(sigmas), device=sigmas.device) == number).float().view(1, -1, 1, 1)

    def predict(x: Tensor, sigma: Tensor, **unused: Any) -> Tensor:
        asked.append(sigma.flatten()[:1].clone())
        rows.append(x.flatten()[: len(asked)].clone())
        return unit(len(asked))

    predict.inner_model = model.inner_model  # type: ignore[attr-defined]
    result = stock(predict, unit(0), sigmas, **options | {"callback": None, "disable": True})
    return asked, [row.tolist() for row in (*rows, result.flatten()[: len(asked) + 1])]


def _record(
    remote: RemoteModel, guider: Any, predict: Callable[[Tensor], Any], asked: list[Tensor]
) -> list[LoopForward] | None:
    """The forwards that ComfyUI would make at each noise level, or None if a `DenoiseLoop` cannot replace them."""
    channels, seen = guider.inner_model.latent_format.latent_channels, list[SimpleNamespace]()

    def note(job: Job, options: dict[str, Any]) -> Any:
        x = job.inputs["x"]
        weights = [1 - guider.cfg if negative else guider.cfg for negative in options["cond_or_uncond"]]
        kept = job if len(seen) < 2 else None
        seen.append(SimpleNamespace(job=kept, timestep=job.inputs["timestep"], weights=weights))
        return x[:, :channels] if isinstance(x, Tensor) else x[0]

    remote.override = note
    try:
        for sigma in asked:
            predict(sigma)
    except UnsupportedError:
        return None
    finally:
        remote.override = None
    count = len(seen) // len(asked)
    first = seen[0].job
    if first.shortcuts or set(first.inputs) != {"x", "timestep"} or not isinstance(first.inputs["x"], Tensor):
        return None
    return [
        LoopForward(seen[at].job.everything, torch.stack([each.timestep for each in seen[at::count]]), seen[at].weights)
        for at in range(count)
    ]
