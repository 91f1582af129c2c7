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

POOL = Pool(poll=lambda: comfy.model_management.throw_exception_if_processing_interrupted())
_OPEN: set["RemoteModel"] = set()


def refusal(things: list[str]) -> InputError:
    return InputError(
        f"Parallel DiT does not support {'; '.join(things)} yet. "
        "Remove what adds it, or load this model with the stock loader."
    )


class RemoteModel:
    """Shared by a loader's MODEL and all its clones. The workers load the file at its first call."""

    def __init__(self, spec: ModelSpec, plan: Plan) -> None:
        self.spec, self.plan = spec, plan
        # What the clone in use asks for that cannot be done.
        self.unsupported: list[str] = []
        _OPEN.add(self)

    def check(self) -> None:
        if self.unsupported:
            raise refusal(self.unsupported)

    def call(self, entry: str, inputs: dict[str, Any], constants: dict[str, Any], device: torch.device) -> Any:
        self.check()
        return map_leaves(lambda tensor: tensor.to(device), POOL.call(self.spec, self.plan, inputs, constants, entry))

    def compute_in(self, dtype: torch.dtype) -> None:
        if dtype != self.spec.compute_dtype:
            earlier, self.spec = self.spec, replace(self.spec, compute_dtype=dtype)
            _unload_if_unused(earlier)

    def offload(self) -> None:
        """Free the workers' copy now. The file is its resting place, and the page cache makes the way back short."""
        if POOL.holds(self.spec):
            POOL.unload(self.spec)
            POOL.rest()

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
