"""Making a loaded pipeline parallel."""

import contextlib
import functools
import inspect
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..planning import calibration
from ..planning.approximations import Approximations, FastAttention, StepCache
from ..planning.config import ParallelConfig, cache_folder
from ..planning.config_json import default_config
from ..planning.plan import Plan
from ..pool import Job, ModelSpec, Pool, plan_for
from ..pool.status import Phase
from . import vae
from .kinds import Guidance, kind_of
from .source import require_unpatched, spec_of
from .support import runs_on_workers
from .transformer import RemoteTransformer, Run

TRANSFORMERS = ("transformer", "transformer_2")
_PROMPT_HALF = {Guidance.NONE: None, Guidance.ONE_BATCH: 1, Guidance.TWO_CALLS: 0}
# An estimate of what a VAE holds at its peak, by which the workers make room for it.
_CELL_PIXELS, _VALUES_A_PIXEL = 64, 2000
# A calibration is valid only for the same values of these arguments.
_CALIBRATED_FOR = (
    "height",
    "width",
    "num_frames",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "strength",
)


def parallelise(
    pipeline: Any,
    config: ParallelConfig | None = None,
    *,
    split_vae: bool = True,
    compile: str | None = None,
    step_cache: StepCache | None = None,
) -> "ParallelPipeline":
    """Move a diffusers pipeline's transformer and VAE to the workers. Call the result as you would the pipeline.

    The pipeline gives up those weights, and works only through the result from then on. With no `config`, every GPU is
    used. Without `split_vae`, one worker runs the VAE. `compile` is "inductor" or "cudagraphs".
    """
    plan = replace(plan_for(config or default_config()), compile=compile)
    return ParallelPipeline(pipeline, plan, split_vae, step_cache)


class ParallelPipeline(contextlib.AbstractContextManager["ParallelPipeline"]):
    """The workers start at its first call, and end with `close`, its `with` block, or this process."""

    def __init__(
        self,
        pipeline: Any,
        plan: Plan,
        split_vae: bool = True,
        step_cache: StepCache | None = None,
        trace_folder: Callable[[], Path] = Path.cwd,
        on_phase: Callable[[Phase | None], None] = lambda phase: None,
    ) -> None:
        self._kind = kind_of(pipeline)
        self.pipeline, self.plan, self._split_vae, self._step_cache = pipeline, plan, split_vae, step_cache
        self.pool = Pool(
            make_room=lambda *wanted: torch.cuda.empty_cache(), trace_folder=trace_folder, on_phase=on_phase
        )
        self._scratch: list[tempfile.TemporaryDirectory[str]] = []
        # Fast attention's window, its methods for each step, and the settings that they were calibrated for.
        self._fast: tuple[int, list[list[int]], dict[str, Any]] | None = None
        models = {name: each for name in (*TRANSFORMERS, "vae") if (each := getattr(pipeline, name, None)) is not None}
        for name, model in models.items():
            require_unpatched(model, name)
        specs = {
            name: spec_of(model, name, self._new_folder)
            for name, model in models.items()
            if runs_on_workers(model, name)
        }
        # The pipeline is changed only after every check, so that a refusal leaves it as it was.
        if "vae" in specs:
            vae.send_to_workers(pipeline.vae, functools.partial(self._transcode, specs.pop("vae")))
        self._transformers = {name: RemoteTransformer(models[name], self._kind, spec) for name, spec in specs.items()}
        for name, remote in self._transformers.items():
            setattr(pipeline, name, remote)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._with_defaults(*args, **kwargs)
        if self._fast and self._fast[2] != self._settings(arguments):
            raise InputError(
                "Fast attention was calibrated for another size, guidance or number of steps. Do it again."
            )
        return self._run(arguments, self._compute)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.pool.release()
        while self._scratch:
            self._scratch.pop().cleanup()

    def calibrate(self, settings: FastAttention, prompts: Sequence[str], reuse: bool = True, **kwargs: Any) -> None:
        """Turn fast attention on, for later calls with the sizes, steps and guidance in `kwargs`.

        It samples `settings.n_calib` times, taking `prompts` in turn. With `reuse`, a saved calibration will do.
        """
        if not self._transformers:
            raise InputError("Fast attention needs the transformer on the workers, which cannot run it. Leave it out.")
        arguments, sums = self._with_defaults(**kwargs), dict[int, Tensor]()

        def measure_step(half: int | None, model: ModelSpec, job: Job) -> Tensor:
            job = replace(job, shortcuts=Approximations(window=settings.window_size, prompt_half=half))
            result, measured = self.pool.measure(model, self.plan, job)
            sums[job.step] = sums.get(job.step, 0) + measured
            return result

        def measure() -> calibration.Errors:
            negative = arguments["negative_prompt"]
            for seed in range(settings.n_calib):
                own = {"prompt": prompts[seed % len(prompts)], "generator": torch.Generator().manual_seed(seed)}
                own["negative_prompt"] = negative[0] if isinstance(negative, list) else negative
                self._run(arguments | own | {"output_type": "latent"}, measure_step)
            return calibration.relative_errors(sums, max(sums) + 1)

        specs, sizes = [each.spec for each in self._transformers.values()], self._settings(arguments)
        key = sizes | {
            "model": [(spec.path, str(spec.compute_dtype)) for spec in specs],
            "scheduler": type(self.pipeline.scheduler).__name__,
            "n_calib": settings.n_calib,
            "window_size": settings.window_size,
        }
        errors = calibration.saved_or_measured(key, " ".join(spec.stamp for spec in specs), measure, reuse)
        self._fast = settings.window_size, calibration.choose_methods(errors, settings.threshold), sizes

    def _with_defaults(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        parameters = inspect.signature(self.pipeline.__call__).parameters
        defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        return defaults | dict(zip(parameters, args, strict=False)) | kwargs

    def _settings(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments.get(name) for name in _CALIBRATED_FOR} | {"cfg": self._kind.guidance(arguments).name}

    def _run(self, arguments: Mapping[str, Any], compute: Callable[[int | None, ModelSpec, Job], Tensor]) -> Any:
        guidance = self._kind.guidance(arguments)
        run = Run(guidance, functools.partial(compute, _PROMPT_HALF[guidance]))
        for transformer in self._transformers.values():
            transformer.run = run
        try:
            return self.pipeline(**arguments)
        finally:
            for transformer in self._transformers.values():
                transformer.run = None
            self.pool.rest()

    def _compute(self, half: int | None, model: ModelSpec, job: Job) -> Tensor:
        approximations = None
        if self._fast:
            approximations = Approximations(window=self._fast[0], methods=self._fast[1][job.step], prompt_half=half)
        if self._step_cache:
            steps = getattr(self.pipeline, "num_timesteps", None) or len(self.pipeline.scheduler.timesteps)
            approximations = self._step_cache.at(job.step, steps, approximations)
        return self.pool.call_each(model, self.plan, [replace(job, shortcuts=approximations)])[0]

    def _transcode(self, spec: ModelSpec, entry: str, tensor: Tensor) -> Tensor:
        cells = math.prod(tensor.shape[-2:]) * (_CELL_PIXELS if entry == "decode" else 1)
        sharers = len(self.plan.devices) if self._split_vae else 1
        room = cells * _VALUES_A_PIXEL * spec.compute_dtype.itemsize // sharers
        tensors = [tensor.to(spec.compute_dtype)]
        return self.pool.transcode(spec, self.plan, entry, tensors, not self._split_vae, room)[0]

    def _new_folder(self) -> Path:
        """A scratch folder in the cache folder, because the system's temporary folder may be in RAM."""
        cache_folder().mkdir(parents=True, exist_ok=True)
        self._scratch.append(tempfile.TemporaryDirectory(prefix="changed-weights-", dir=cache_folder()))
        return Path(self._scratch[-1].name)
