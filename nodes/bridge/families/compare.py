"""Comparing families' forwards with ComfyUI's. It runs on the CPU, in a process that `verdicts.py` starts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_patcher
import comfy.sample
import comfy.supported_models
import torch
from safetensors.torch import save_file
from torch import Tensor

from ....dist_backend.planning.plan import Plan
from ....dist_backend.pool import ModelSpec, Pool
from .configs import KNOWN_CONFIGS
from .forward_spec import forward_name, named_arguments
from .forward_specs import FORWARD_SPECS
from .probes import PROBES, Probe, noise

_CPU, _PLAN = torch.device("cpu"), Plan(("cpu",))


def main(folder: Path, families: Sequence[str]) -> None:
    """Write `errors.json` in `folder`: for each family its largest relative error, or as text why there is none."""
    errors: dict[str, float | str] = {}
    with Pool() as pool, torch.inference_mode():
        for number, family in enumerate(families):
            try:
                errors[family] = max(
                    _error(pool, probe, KNOWN_CONFIGS[family].assumes, folder / f"{number}-{at}.safetensors")
                    for at, probe in enumerate(PROBES[family])
                )
            except Exception as error:
                errors[family] = f"{type(error).__name__}: {error}".splitlines()[0]
    (folder / "errors.json").write_text(json.dumps(errors))


def _error(pool: Pool, probe: Probe, assumed: Mapping[str, Any], path: Path) -> float:
    """Sample one step on ComfyUI's model, and put each call of it to a worker too."""
    model = _random_model(probe.kind, {**assumed, **probe.config}, path)
    inner, forward_spec, spec = model.diffusion_model, FORWARD_SPECS[probe.kind], ModelSpec.of(path)
    bind, errors = named_arguments(getattr(inner, forward_name(inner))), dict[str, float]()

    def compare(name: str, ours: Callable[..., Any]) -> None:
        theirs = getattr(inner, name)

        def both(*args: Any, **kwargs: Any) -> Any:
            # Ours goes first, because ComfyUI's forward writes to its options.
            result, expected = ours(*args, **kwargs), theirs(*args, **kwargs)
            errors[name] = max(errors.get(name, 0.0), _distance(result, expected))
            return expected

        setattr(inner, name, both)

    def entry_point(name: str) -> Callable[..., Any]:
        return lambda text, **options: pool.call(spec, _PLAN, {"text": text, **options}, entry=name)

    for name in forward_spec.entry_points:
        compare(name, entry_point(name))
    compare(forward_name(inner), lambda *a, **k: pool.call(spec, _PLAN, *forward_spec.prepare(inner, bind(*a, **k))))
    _sample(model, probe)
    if forward_name(inner) not in errors:
        raise RuntimeError(f"ComfyUI sampled without calling {type(inner).__name__}.{forward_name(inner)}")
    return max(errors.values())


def _random_model(kind: str, config: dict[str, Any], path: Path) -> Any:
    """ComfyUI's model with seeded weights, which are also saved at `path`."""
    model_config = getattr(comfy.supported_models, kind)(config)
    model_config.set_inference_dtype(torch.float32, None)
    model, generator = model_config.get_model({}, "", device=_CPU), torch.Generator().manual_seed(0)
    weights = model.diffusion_model.state_dict()
    for name, weight in weights.items():
        # Wan Animate's blur is saved with the weights, but is fixed.
        if not name.endswith(".kernel"):
            weight.copy_(_scaled(name, torch.randn(weight.shape, generator=generator)))
    settings = {"config": json.dumps({"transformer": config})}
    save_file({name: weight.contiguous() for name, weight in weights.items()}, path, settings)
    return model


def _scaled(name: str, values: Tensor) -> Tensor:
    """Large enough that attention is far from uniform. With the usual small weights, a change to it goes unseen."""
    if name.endswith("bias"):
        return values * 0.1
    if values.ndim == 1:
        return values * 0.1 + 1
    if "motion_encoder" in name:
        # It scales its own weights.
        return values
    return values / math.sqrt(values.shape[1:].numel()) if name.endswith("weight") else values * 0.3


def _sample(model: Any, probe: Probe) -> None:
    latents, mask = [noise(*shape) for shape in probe.shapes], None
    if probe.is_masked:
        mask = torch.ones(1, 1, *probe.shapes[0][2:])
        mask[:, :, 0] = 0.3
    latent = latents[0]
    if len(latents) > 1:
        from comfy.nested_tensor import NestedTensor

        latent = NestedTensor(latents)
    prompt = [[noise(1, 7, probe.text_width), dict(probe.conditioning)]]
    patcher = comfy.model_patcher.ModelPatcher(model, _CPU, _CPU)
    # Part of the way down the schedule, since at its top some terms vanish.
    settings = {"denoise": 0.5, "noise_mask": mask, "disable_pbar": True, "seed": 0}
    start = comfy.sample.prepare_noise(latent, 1)
    comfy.sample.sample(patcher, start, 1, 1.0, "euler", "simple", prompt, prompt, latent, **settings)


def _distance(ours: Any, theirs: Any) -> float:
    """The largest error over the largest value, for the worst of the streams."""
    if not isinstance(theirs, Tensor):
        return max(_distance(*pair) for pair in zip(ours, theirs, strict=True))
    error = float((ours - theirs).abs().max() / theirs.abs().max()) if ours.shape == theirs.shape else math.inf
    return math.inf if math.isnan(error) else error
