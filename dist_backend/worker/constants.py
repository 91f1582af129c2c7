"""The tensors that stay the same over a run, which the parent sends only once."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..protocol.codec import TensorRef


class ConstantCache:
    def __init__(self) -> None:
        # By slot. A tensor is copied to the device when it is first wanted there.
        self.on_host: dict[str, Tensor] = {}
        self._on_device: dict[str, Tensor] = {}

    def update(self, keep: Iterable[str], new: Mapping[str, Tensor]) -> None:
        self.on_host = {slot: self.on_host[slot] for slot in keep} | dict(new)
        self._on_device = {slot: each for slot, each in self._on_device.items() if slot in self.on_host}

    def fetch(self, value: Any, device: torch.device) -> Any:
        """One input of a job, on `device` if it is a tensor or a reference to a held one."""
        if not isinstance(value, TensorRef):
            return value.to(device) if isinstance(value, Tensor) else value
        if device.type == "cpu":
            return self.on_host[value.slot]
        if value.slot not in self._on_device:
            self._on_device[value.slot] = self.on_host[value.slot].to(device)
        return self._on_device[value.slot]
