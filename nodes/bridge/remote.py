"""The one pool that a ComfyUI process has, and a loader's handle on a model in it."""

import threading
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch
from server import PromptServer

from ...dist_backend.errors import InputError
from ...dist_backend.plan import Plan
from ...dist_backend.pool import ModelSpec, Pool
from ...dist_backend.protocol.values import map_leaves
from ...dist_backend.weights.patches import Patches
from .memory import Tenants, make_room

POOL = Pool(lambda: comfy.model_management.throw_exception_if_processing_interrupted(), make_room)
_TENANTS = Tenants(POOL)
_OPEN: set["RemoteModel"] = set()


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
        _OPEN.add(self)

    def check(self) -> None:
        if self.unsupported:
            raise refusal(self.unsupported)

    def call(self, entry: str, inputs: dict[str, Any], constants: dict[str, Any], device: torch.device) -> Any:
        self.check()
        _TENANTS.announce(self.plan.devices)
        result = POOL.call(self.spec, self.plan, inputs, constants, entry, self.patches)
        return map_leaves(lambda tensor: tensor.to(device), result)

    def compute_in(self, dtype: torch.dtype, force_cast: bool) -> None:
        """With `force_cast`, as after `ModelComputeDtype`, ComfyUI unpacks quantised weights to multiply by them."""
        wanted = replace(self._as_loaded, compute_dtype=dtype, fast=() if force_cast else self._as_loaded.fast)
        if wanted != self.spec:
            earlier, self.spec = self.spec, wanted
            _unload_if_unused(earlier)

    def close(self) -> None:
        """Runs in a finalizer, so on any thread, and must not block."""
        _OPEN.discard(self)
        _unload_if_unused(self.spec)
        # Between prompts, only "Free model and node cache" drops the last model. In a prompt, another is coming.
        if not _OPEN and not PromptServer.instance.prompt_queue.currently_running:
            release_if_unused()


def release_if_unused() -> None:
    threading.Thread(target=POOL.release_if_unused, daemon=True).start()


def _unload_if_unused(spec: ModelSpec) -> None:
    if all(model.spec != spec for model in _OPEN.copy()):
        POOL.unload(spec)
