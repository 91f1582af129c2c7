"""Putting the lossy methods on a MODEL, and calibrating fast attention with the user's own sampling."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...dist_backend.errors import InputError
from ...dist_backend.planning import calibration
from ...dist_backend.planning.approximations import Approximations, FastAttention, StepCache
from ...dist_backend.pool import Job
from ...dist_backend.weights.patches import Patch, Patches
from .jobs import FAST_ATTENTION, STEP_CACHES
from .patcher import ParallelPatcher
from .remote import RemoteModel

_SAMPLED_VALUES = 1024


def _clone(model: Any, node: str) -> Any:
    if not isinstance(model, ParallelPatcher):
        raise InputError(f"{node} works on the workers. Load its model with a Parallel DiT loader, or remove it.")
    if model.router.family is None:
        raise InputError(f"{node} needs the family engine, which cannot run {model.router.engines.family}. Remove it.")
    return model.clone()


def with_step_cache(model: Any, cache: StepCache) -> ParallelPatcher:
    model = _clone(model, "ParallelDiTStepCache")
    options = model.model_options.setdefault("transformer_options", {})
    options[STEP_CACHES] = options.get(STEP_CACHES, {}) | {cache.method: cache}
    return model


def with_fast_attention(model: Any, settings: FastAttention) -> ParallelPatcher:
    model = _clone(model, "ParallelDiTFastAttention")
    model.remove_wrappers_with_key("sampler_sample", FAST_ATTENTION)
    wrapper = functools.partial(_sample, model.router.family.remote, settings)
    model.add_wrapper_with_key("sampler_sample", FAST_ATTENTION, wrapper)
    return model


def _sample(
    remote: RemoteModel,
    settings: FastAttention,
    executor: Any,
    guider: Any,
    sigmas: Tensor,
    extra_args: dict[str, Any],
    callback: Any,
    noise: Tensor,
    *rest: Any,
) -> Tensor:
    options = extra_args["model_options"].setdefault("transformer_options", {})
    if "easycache" in options:
        raise InputError(
            "EasyCache or LazyCache cannot be used under ParallelDiTFastAttention, whose calibration would fill that "
            "cache. Remove one of the two."
        )

    def sample(noise: Tensor, callback: Any = None) -> Tensor:
        return executor(guider, sigmas, extra_args, callback, noise, *rest)

    function = getattr(executor.class_obj, "sampler_function", type(executor.class_obj))
    key = {
        "model": [remote.spec.path, str(remote.spec.storage_dtype), str(remote.spec.compute_dtype)],
        "loras": _fingerprint(remote.patches),
        "latent": list(noise.shape),
        "sigmas": [float(f"{sigma:.5g}") for sigma in sigmas.tolist()],
        "sampler": getattr(function, "__name__", type(function).__name__),
        "cfg": getattr(guider, "cfg", None),
        "n_calib": settings.n_calib,
        "window_size": settings.window_size,
    }
    options[FAST_ATTENTION] = settings.window_size, None
    measure = functools.partial(_measure, remote, sample, noise, settings.n_calib, len(sigmas) - 1)
    errors = calibration.saved_or_measured(key, remote.spec.stamp, measure)
    options[FAST_ATTENTION] = settings.window_size, calibration.choose_methods(errors, settings.threshold)
    return sample(noise, callback)


def _measure(
    remote: RemoteModel, sample: Callable[[Tensor], Tensor], noise: Tensor, count: int, steps: int
) -> calibration.Errors:
    sums: dict[int, Tensor] = {}

    def measure(job: Job, options: dict[str, Any]) -> Any:
        assert job.shortcuts is not None
        exact = Approximations(window=job.shortcuts.window, prompt_half=job.shortcuts.prompt_half)
        result, measured = remote.measure(replace(job, conditioning=f"calibrating {job.conditioning}", shortcuts=exact))
        sums[job.step] = sums.get(job.step, 0) + measured
        return result

    remote.override = measure
    try:
        with torch.random.fork_rng([noise.device] if noise.is_cuda else []):
            # A sampler that adds no noise would give the same each time.
            for seed in range(count if noise.any() else 1):
                other = torch.randn(noise.shape, generator=torch.Generator().manual_seed(seed))
                sample(other.to(noise) * noise.any())
    finally:
        remote.override = None
    return calibration.relative_errors(sums, steps)


def _fingerprint(patches: Patches) -> str:
    def start(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.shape, float(tensor.flatten()[:_SAMPLED_VALUES].double().sum())

    def described(patch: Patch) -> dict[str, Any]:
        # Its `merge` follows from the model, which the calibration's key has too.
        return {name: each for name, each in vars(patch.with_tensors(start)).items() if name != "merge"}

    listed = {name: list(map(described, each)) for name, each in sorted(patches.items())}
    return hashlib.sha256(repr(listed).encode()).hexdigest()
