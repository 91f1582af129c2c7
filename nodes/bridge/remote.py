"""The one pool that a ComfyUI process has, and which of its models the loaders' outputs still hold."""

import functools
import threading
import weakref
from pathlib import Path

import comfy.model_management
import folder_paths
from server import PromptServer

from ...dist_backend.planning.config import ParallelConfig
from ...dist_backend.planning.config_json import default_config
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import ModelSpec, Pool
from ...dist_backend.pool.status import describe_phase
from .comfy_memory import ComfyMemory
from .devices import plan_in_comfyui, plans_of_models
from .memory import WorkerDevices
from .prompt_graph import running_prompts

MEMORY = ComfyMemory()
POOL = Pool(
    lambda: comfy.model_management.throw_exception_if_processing_interrupted(),
    MEMORY,
    lambda: Path(folder_paths.get_output_directory()) / "parallel_dit",
    lambda phase: PromptServer.instance.send_sync("parallel_dit.phase", {"phase": describe_phase(phase)}),
)
_DEVICES = WorkerDevices(POOL, MEMORY)
# By the `id` of the object that holds each.
_OPEN: dict[int, ModelSpec] = {}


def hold_open(owner: object, spec: ModelSpec) -> None:
    """The workers drop the model when `owner` goes."""
    _OPEN[id(owner)] = spec
    weakref.finalize(owner, _close, id(owner)).atexit = False


def _close(owner: int) -> None:
    """Runs in a finalizer, so on any thread, and must not block."""
    if (spec := _OPEN.pop(owner)) not in _OPEN.copy().values():
        POOL.unload(spec)
    # Between prompts, only "Free model and node cache" drops the last model. In a prompt, another is coming.
    if not _OPEN and not PromptServer.instance.prompt_queue.currently_running:
        release_if_unused()


class RemoteHelper:
    """A VAE or an upscale model in the workers, which drop it when this object goes."""

    def __init__(self, spec: ModelSpec, config: ParallelConfig | None) -> None:
        self.spec, self._plan = spec, plan_in_comfyui(config or default_config())
        self._default = None if config else self._plan
        self._models_plans = functools.lru_cache(1)(plans_of_models)
        hold_open(self, spec)

    def plan(self) -> Plan:
        if self._default:
            # With no config of its own, it must not make the model's workers start again on other devices.
            running, wanted = POOL.running_plan(), self._models_plans(running_prompts())
            if wanted and not (running and any(each.place == running.place for each in wanted)):
                running = wanted[0]
            self._plan = running or self._default
        return self._plan


def prepare_workers(plan: Plan) -> None:
    _DEVICES.announce(plan.local_devices)


def release_if_none_is_open() -> None:
    """For workers that were started for a prompt which ended before its loader ran. Nothing else would stop them."""
    if not _OPEN:
        POOL.release()


def release_if_unused() -> None:
    threading.Thread(target=POOL.release_if_unused, daemon=True).start()
