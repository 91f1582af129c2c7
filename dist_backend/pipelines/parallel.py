"""Making a loaded pipeline parallel."""

import contextlib
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, UnsupportedError
from ..planning import calibration
from ..planning.approximations import Approximations, FastAttention, StepCache
from ..planning.config import ParallelConfig, cache_folder
from ..planning.config_json import default_config
from ..planning.plan import Plan
from ..pool import Pool, plan_for
from ..pool.host_memory import HostMemory
from ..pool.plain_client import PlainClient
from ..pool.status import Phase
from .plain_data import KINDS
from .recipe import recipe_of
from .remote_model import RemoteTransformer, RemoteVae, warn_of_staying
from .run import Run
from .source import spec_of

VAE = "vae"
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


def is_transformer(name: str) -> bool:
    """Takes the name of one of a pipeline's parts."""
    return "transformer" in name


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
        self.pipeline, self.plan, self._step_cache = pipeline, plan, step_cache
        self.pool = Pool(host=_TorchMemory(), trace_folder=trace_folder, on_phase=on_phase)
        self._scratch: list[tempfile.TemporaryDirectory[str]] = []
        # Fast attention's window, its methods for each step, and the settings that they were calibrated for.
        self._fast: tuple[int, list[list[int]], dict[str, Any]] | None = None
        parts = getattr(pipeline, "components", {})
        models = {
            name: each for name, each in parts.items() if each is not None and (is_transformer(name) or name == VAE)
        }
        if not any(map(is_transformer, models)):
            raise InputError(f"{type(pipeline).__name__} has no transformer to share out. Use it as it is.")
        clients = {name: client for name, model in models.items() if (client := self._client(model, name))}
        # The pipeline is changed only after every check, so that a refusal leaves it as it was.
        if client := clients.pop(VAE, None):
            pipeline.vae = RemoteVae(models[VAE], VAE, client, _scale_of(pipeline), split_vae)
        self._transformers = {name: RemoteTransformer(models[name], name, each) for name, each in clients.items()}
        for name, remote in self._transformers.items():
            setattr(pipeline, name, remote)

    def _client(self, model: Any, name: str) -> PlainClient | None:
        try:
            recipe = recipe_of(model)
        except UnsupportedError as error:
            warn_of_staying(name, str(error))
            return None
        spec = spec_of(model, name, self._new_folder)
        client = PlainClient(self.pool, spec, type(model).__name__, self.plan, "diffusers", KINDS)
        client.recipe = recipe
        return client

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._with_defaults(*args, **kwargs)
        if self._fast and self._fast[2] != self._settings(arguments):
            raise InputError(
                "Fast attention was calibrated for another size, guidance or number of steps. Do it again."
            )
        return self._run(arguments, Run(self._approximate, may_wait=not self._fast and self.plan.stages == 1))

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

        def measuring(step: int, half: int | None) -> Approximations:
            return Approximations(window=settings.window_size, prompt_half=half)

        def measure() -> calibration.Errors:
            for seed in range(settings.n_calib):
                own = {"prompt": prompts[seed % len(prompts)], "generator": torch.Generator().manual_seed(seed)}
                if isinstance(negative := arguments.get("negative_prompt"), list):
                    own["negative_prompt"] = negative[0]
                self._run(arguments | own | {"output_type": "latent"}, run := Run(measuring, may_wait=False))
                sums.update({step: sums.get(step, 0) + each for step, each in run.sums.items()})
            if not sums:
                raise InputError(
                    "Fast attention needs the transformer on the workers, which cannot run it. Leave it out."
                )
            return calibration.relative_errors(sums, max(sums) + 1)

        specs, sizes = [each.client.spec for each in self._transformers.values()], self._settings(arguments)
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
        has_negative = any(arguments.get(name) is not None for name in ("negative_prompt", "negative_prompt_embeds"))
        # Only under `true_cfg_scale` does the negative prompt decide whether there is guidance.
        is_guided = has_negative and (arguments.get("true_cfg_scale") or 1) > 1
        return {name: arguments.get(name) for name in _CALIBRATED_FOR} | {"cfg": is_guided}

    def _run(self, arguments: Mapping[str, Any], run: Run) -> Any:
        for transformer in self._transformers.values():
            transformer.on_call = run.call
        try:
            result = self.pipeline(**arguments)
            run.finish()
            return result
        finally:
            for transformer in self._transformers.values():
                transformer.on_call = None
                transformer.client.end_run()
            self.pool.rest()

    def _approximate(self, step: int, half: int | None) -> Approximations | None:
        approximations = None
        if self._fast:
            approximations = Approximations(window=self._fast[0], methods=self._fast[1][step], prompt_half=half)
        if self._step_cache:
            steps = getattr(self.pipeline, "num_timesteps", None) or len(self.pipeline.scheduler.timesteps)
            approximations = self._step_cache.at(step, steps, approximations)
        return approximations

    def _new_folder(self) -> Path:
        """A scratch folder in the cache folder, because the system's temporary folder may be in RAM."""
        cache_folder().mkdir(parents=True, exist_ok=True)
        self._scratch.append(tempfile.TemporaryDirectory(prefix="changed-weights-", dir=cache_folder()))
        return Path(self._scratch[-1].name)


class _TorchMemory(HostMemory):
    def make_room(self, devices: Sequence[str], wanted: int, spares_neighbours: bool) -> None:
        torch.cuda.empty_cache()


def _scale_of(pipeline: Any) -> int:
    """The pixels along a side of a latent's cell. Pipelines have several names for it."""
    names = ("vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
    return int(next((getattr(pipeline, name) for name in names if hasattr(pipeline, name)), 8))
