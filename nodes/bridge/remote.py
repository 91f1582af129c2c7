"""The one pool that a ComfyUI process has, and a loader's handle on a model in it."""

import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch
from server import PromptServer

from ...dist_backend.errors import InputError
from ...dist_backend.plan import Plan
from ...dist_backend.pool import Course, Job, ModelSpec, Pool
from ...dist_backend.weights.patches import Patches
from .company import Company
from .jobs import job_for
from .memory import Tenants, make_room

POOL = Pool(
    lambda: comfy.model_management.throw_exception_if_processing_interrupted(),
    make_room,
    lambda: Path(folder_paths.get_output_directory()) / "parallel_dit",
    lambda phase: PromptServer.instance.send_sync("parallel_dit.phase", {"phase": phase and asdict(phase)}),
)
_TENANTS = Tenants(POOL)
_OPEN: set["RemoteModel"] = set()
# Models whose loader's output has gone, and which the workers still have.
_CLOSED: set[ModelSpec] = set()


def refusal(things: list[str]) -> InputError:
    return InputError(
        f"Parallel DiT does not support {'; '.join(things)} yet. "
        "Remove what adds it, or load this model with the stock loader."
    )


class RemoteModel:
    """Shared by a loader's MODEL and all its clones. The workers load the file at its first call."""

    def __init__(self, spec: ModelSpec, plan: Plan, shapes: dict[str, tuple[int, ...]]) -> None:
        self.spec, self.plan, self.shapes = spec, plan, shapes
        self._as_loaded = spec
        # The clone in use: its patches, its `patches_uuid`, and what it asks for that cannot be done.
        self.patches: Patches = {}
        self.patches_uuid: object = None
        self.unsupported: list[str] = []
        # The samplings that are running in step, if several are.
        self.company: Company | None = None
        # Answers forwards in place of the workers, while `course` finds out what they would be, or in a calibration.
        self.instead: Callable[[Job, dict[str, Any]], Any] | None = None
        _OPEN.add(self)

    def check(self) -> None:
        if self.unsupported:
            raise refusal(self.unsupported)

    def call(self, entry: str, inputs: dict[str, Any]) -> Any:
        self._prepare()
        return POOL.call(self.spec, self.plan, inputs, entry=entry, patches=self.patches)

    def forward(self, inputs: dict[str, Any], constants: dict[str, Any], options: dict[str, Any]) -> Any:
        job = job_for(self.plan, inputs, constants, options)
        return self.instead(job, options) if self.instead else self.run(job)

    def run(self, job: Job | Course) -> Any:
        return self.company.ask(job) if self.company else self.run_each([job])[0]

    def run_each(self, jobs: list[Job | Course]) -> list[Any]:
        self._prepare()
        return POOL.call_each(self.spec, self.plan, jobs, self.patches)

    def measure(self, job: Job) -> tuple[Any, torch.Tensor]:
        self._prepare()
        return POOL.measure(self.spec, self.plan, job, self.patches)

    def transcode(self, entry: str, tensors: list[torch.Tensor], whole: bool, room: int) -> list[torch.Tensor]:
        self._prepare()
        return POOL.transcode(self.spec, self.plan, entry, tensors, whole, room)

    def _prepare(self) -> None:
        self.check()
        _unload_closed()
        _TENANTS.announce(self.plan.local_devices)

    def use(self, dtype: torch.dtype, force_cast: bool, addon: tuple[str, str] | None) -> None:
        """With `force_cast`, as after `ModelComputeDtype`, ComfyUI unpacks quantised weights to multiply by them."""
        fast = () if force_cast else self._as_loaded.fast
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


def release_if_unused() -> None:
    _unload_closed()
    threading.Thread(target=POOL.release_if_unused, daemon=True).start()


def _unload_closed() -> None:
    """A changed config makes ComfyUI drop a loader's output before it runs the loader again. Such a model stays."""
    in_use = [model.spec for model in _OPEN.copy()]
    for spec in _CLOSED.copy():
        reopened = any((each.path, each.vae) == (spec.path, spec.vae) for each in in_use)
        if reopened or not _prompt_loads(spec.path):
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
