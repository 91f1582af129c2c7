"""Putting the lossy methods on a MODEL, and calibrating fast attention with the user's own sampling."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....dist_backend.errors import InputError
from ....dist_backend.planning import calibration
from ....dist_backend.planning.approximations import FastAttention, StepCache
from ...native.fingerprints import is_shell, tensors_in
from ...native.weight_guard import guards_paused
from ..jobs import FAST_ATTENTION, STEP_CACHES
from ..model.patcher import ParallelPatcher

_SAMPLED_VALUES = 1024


def _clone(model: Any, node: str) -> Any:
    if not isinstance(model, ParallelPatcher):
        raise InputError(
            f"{node} needs a parallel model. Load its model with a Parallel DiT loader, or add ParallelDiTApply."
        )
    return model.clone()


def with_step_cache(model: Any, cache: StepCache) -> ParallelPatcher:
    model = _clone(model, "ParallelDiTStepCache")
    options = model.model_options.setdefault("transformer_options", {})
    options[STEP_CACHES] = options.get(STEP_CACHES, {}) | {cache.method: cache}
    return model


def with_fast_attention(model: Any, settings: FastAttention) -> ParallelPatcher:
    model = _clone(model, "ParallelDiTFastAttention")
    model.remove_wrappers_with_key("sampler_sample", FAST_ATTENTION)
    wrapper = functools.partial(_sample, settings)
    model.add_wrapper_with_key("sampler_sample", FAST_ATTENTION, wrapper)
    return model


def _sample(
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

    if not getattr(patcher := guider.model_patcher, "is_weightless", False):
        return sample(noise, callback)
    spec = patcher.router.spec
    function = getattr(executor.class_obj, "sampler_function", type(executor.class_obj))
    key = {
        "model": [spec.path, str(spec.storage_dtype), str(spec.compute_dtype)],
        "loras": _fingerprint_of_weights(patcher),
        "latent": list(noise.shape),
        "sigmas": [float(f"{sigma:.5g}") for sigma in sigmas.tolist()],
        "sampler": getattr(function, "__name__", type(function).__name__),
        "cfg": getattr(guider, "cfg", None),
        "n_calib": settings.n_calib,
        "window_size": settings.window_size,
    }
    options[FAST_ATTENTION] = settings.window_size, None
    measure = functools.partial(_measure, patcher, sample, noise, settings.n_calib, len(sigmas) - 1)
    try:
        errors = calibration.saved_or_measured(key, spec.stamp, measure)
    except _RunsAsStockError:
        return sample(noise, callback)
    options[FAST_ATTENTION] = settings.window_size, calibration.choose_methods(errors, settings.threshold)
    return sample(noise, callback)


class _RunsAsStockError(Exception):
    """There is nothing to measure, or to save."""


def _measure(
    patcher: Any, sample: Callable[[Tensor], Tensor], noise: Tensor, count: int, steps: int
) -> calibration.Errors:
    sums: dict[int, Tensor] = {}
    patcher.router.sums = sums
    try:
        with torch.random.fork_rng([noise.device] if noise.is_cuda else []):
            # A sampler that adds no noise would give the same each time.
            for seed in range(count if noise.any() else 1):
                other = torch.randn(noise.shape, generator=torch.Generator().manual_seed(seed))
                sample(other.to(noise) * noise.any())
                if not patcher.is_weightless:
                    raise _RunsAsStockError
    finally:
        patcher.router.sums = None
    return calibration.relative_errors(sums, steps)


def _start(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, float(tensor.flatten()[:_SAMPLED_VALUES].double().sum())


def _fingerprint_of_weights(patcher: Any) -> str:
    """Of what the file's name does not tell: the LoRAs, and the weights of a MODEL that has no file."""
    with guards_paused():
        if (file := patcher.router.loaded.weights) and not patcher.patches and not any(file.changed(values_too=True)):
            return hashlib.sha256(b"{}").hexdigest()
        tensors = tensors_in([list(patcher.model.diffusion_model.parameters()), sorted(patcher.patches.items())])
        starts = [_start(each) for each in tensors if not is_shell(each)]
    strengths = [(name, [(each[0], each[2]) for each in listed]) for name, listed in sorted(patcher.patches.items())]
    return hashlib.sha256(repr((starts, strengths)).encode()).hexdigest()
