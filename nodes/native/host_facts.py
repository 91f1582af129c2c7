"""What the backend has to be told about ComfyUI's layers and about the mirror, to split a model."""

import random
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any

import comfy.model_management as management
import numpy as np
import torch
from torch import Tensor

from ...dist_backend.accel.signature import Identity
from ...dist_backend.worker.engine_context import EngineContext
from .effects import Line
from .fingerprints import may_copy_lazily
from .mirror.heap import Heap
from .mirror.kinds import ByValue
from .mirror.origins import is_pack_code
from .stock_layer import is_by_token
from .weights import FETCH


class HostFacts:
    private_attributes: Collection[str] = (FETCH,)
    is_by_token = staticmethod(is_by_token)
    may_copy_lazily = staticmethod(may_copy_lazily)

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        # What the call has printed so far.
        self.lines: list[Line] = []

    def is_shared(self, tensor: Tensor) -> bool:
        return id(tensor) in self._heap.by_id

    def is_foreign(self, value: FunctionType | ModuleType | type) -> bool:
        if isinstance(value, type):
            return is_pack_code({"__name__": value.__module__})
        return is_pack_code(vars(value) if isinstance(value, ModuleType) else value.__globals__)

    def effects(self) -> object:
        states = [
            (
                node,
                [
                    each if isinstance(node.kind, ByValue) else Identity(each)
                    for each in node.kind.read(node.value).values()
                ],
            )
            for node in self._heap.changed()
        ]
        numpy: Any = np.random.get_state()
        return states, len(self.lines), random.getstate(), numpy[1].tobytes(), numpy[2:]


def least_free_memory(context: EngineContext) -> int:
    """That of the job's fullest device, so that all its workers decide alike. Each must ask."""
    own = torch.tensor(int(management.get_free_memory(context.device)), device=context.device)
    return int(context.groups.job_and_tensor.all_gather(own).min())
