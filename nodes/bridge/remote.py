"""The one pool that a ComfyUI process has, and a loader's handle on a model in it."""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch
from server import PromptServer

from ...dist_backend.planning.config import ParallelConfig
from ...dist_backend.planning.config_json import default_config
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Job, ModelSpec, Pool
from ...dist_backend.pool.status import describe_phase
from ...dist_backend.weights.patches import Patches
from .devices import plan_in_comfyui, plans_of_models, running_prompts
from .memory import WorkerDevices, make_room

POOL = Pool(
    lambda: comfy.model_management.throw_exception_if_processing_interrupted(),
    make_room,
    lambda: Path(folder_paths.get_output_directory()) / "parallel_dit",
    lambda phase: PromptServer.instance.send_sync("parallel_dit.phase", {"phase": describe_phase(phase)}),
)
_DEVICES = WorkerDevices(POOL)
_OPEN: set["RemoteModel"] = set()
# Models whose loader's output has gone, and which the workers still have.
_CLOSED: set[ModelSpec] = set()


class RemoteModel:
    """Shared by a loader's MODEL and all its clones. The workers load the file at its first call."""

    def __init__(self, spec: ModelSpec, plan: Plan) -> None:
        self.spec, self.plan = spec, plan
        self._as_loaded = spec
        # The patches of the clone in use, and its `patches_uuid`.
        self.patches: Patches = {}
        self.patches_uuid: object = None
        # Answers forwards in place of the workers, while `denoise_loop` records them.
        self.override: Callable[[Job, dict[str, Any]], Any] | None = None
        _OPEN.add(self)

    def entry_point(self, name: str, inputs: dict[str, Any]) -> torch.Tensor:
        prepare_workers(self.plan)
        return POOL.call(self.spec, self.plan, inputs, entry=name, patches=self.patches)

    def measure(self, job: Job) -> tuple[Any, torch.Tensor]:
        prepare_workers(self.plan)
        return POOL.measure(self.spec, self.plan, job, self.patches)

    def use(self, dtype: torch.dtype, force_cast: bool, addon: tuple[str, str] | None) -> None:
        """Set the dtype and ControlNet. As in stock's static loading, `force_cast` turns quantised kernels off."""
        fast = () if force_cast and not self.spec.is_dynamic else self._as_loaded.fast
        wanted = replace(self._as_loaded, compute_dtype=dtype, fast=fast, addon=addon)
        if wanted != self.spec:
            _CLOSED.add(self.spec)
            self.spec = wanted

    def close(self) -> None:
        """Runs in a finalizer, so on any thread, and must not block."""
        _OPEN.discard(self)
        _CLOSED.add(self.spec)
        _unload_closed()
        # Between prompts, only "Free model and node cache" drops the last model. In a prompt, another is coming.
        if not _OPEN and not PromptServer.instance.prompt_queue.currently_running:
            release_if_unused()


class RemoteHelper:
    """A VAE or an upscale model in the workers, which drop it when this object goes."""

    def __init__(self, spec: ModelSpec, config: ParallelConfig | None) -> None:
        self.model = RemoteModel(spec, plan_in_comfyui(config or default_config()))
        self._default = None if config else self.model.plan
        self._models_plans = functools.lru_cache(1)(plans_of_models)
        weakref.finalize(self, self.model.close).atexit = False

    def plan(self) -> Plan:
        if self._default:
            # With no config of its own, it must not make the model's workers start again on other devices.
            running, wanted = POOL.running_plan(), self._models_plans(running_prompts())
            if wanted and not (running and any(each.place == running.place for each in wanted)):
                running = wanted[0]
            self.model.plan = running or self._default
        return self.model.plan


def prepare_workers(plan: Plan) -> None:
    _unload_closed()
    _DEVICES.announce(plan.local_devices)


def release_if_unused() -> None:
    _unload_closed()
    threading.Thread(target=POOL.release_if_unused, daemon=True).start()


def _unload_closed() -> None:
    """Unload closed models, except one that the running prompt is about to load again, as after a changed config."""
    in_use = [model.spec for model in _OPEN.copy()]
    for spec in _CLOSED.copy():
        reopened = any((each.path, each.engine) == (spec.path, None) for each in in_use)
        if reopened or spec.engine or not _prompt_loads(spec.path):
            _CLOSED.discard(spec)
            if spec not in in_use:
                POOL.unload(spec)


def _prompt_loads(path: str) -> bool:
    """Whether the running prompt gives this file's name, with its subfolder, to one of our loaders."""
    names = {str(Path(*Path(path).parts[start:])) for start in range(len(Path(path).parts))}
    return any(
        isinstance(value, str) and str(Path(value)) in names
        for item in list(PromptServer.instance.prompt_queue.currently_running.values())
        for node in item[2].values()
        if str(node.get("class_type")).startswith("ParallelDiT")
        for value in node.get("inputs", {}).values()
    )
