"""One process that does the work of rank 0 of several, with no other worker. Only its timing means anything."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..dist_backend.attention.choice import KernelSelector
from ..dist_backend.models.families import read_model
from ..dist_backend.parallel.mesh import Mesh
from ..dist_backend.parallel.stats import CommStats
from ..dist_backend.parallel.transport.interface import Handle, Transport
from ..dist_backend.planning.cost import Split
from ..dist_backend.pool import ModelSpec
from ..dist_backend.protocol.codec import TensorRef
from ..dist_backend.protocol.messages import Execute
from ..dist_backend.weights.patches import Patches
from ..dist_backend.worker.constants import ConstantCache
from ..dist_backend.worker.device import Device
from ..dist_backend.worker.loader import Dtypes, build_model
from ..dist_backend.worker.model_runner import ModelRunner
from ..dist_backend.worker.progress import Progress


class FreeLink:
    """A stand-in transport and group that returns what it is sent. On a GPU it copies on a side stream."""

    name, rank = "free link", 0

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._device = size, device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @property
    def world(self) -> "FreeLink":
        return self

    def split(self, members: list[list[int]], is_for_weights: bool = False) -> "FreeLink":
        return FreeLink(len(members[0]), self._device)

    def progress(self) -> bool:
        return False

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int]) -> Handle:
        count = min(len(incoming), len(outgoing))
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            incoming[:count] = outgoing[:count]
            incoming[count:] = 0
        return self._stream.record_event() if self._stream else self

    def all_reduce(self, tensor: Tensor) -> None:
        """Does nothing: this rank's part is used as the sum."""

    def wait(self) -> None:
        """On the CPU an exchange is over when it starts."""


class OneRank:
    """Runs a model with a worker's own code, in this process."""

    def __init__(self, spec: ModelSpec, device: Device, patches: Patches = MappingProxyType({})) -> None:
        self._device, self._progress = device, Progress()
        precision = Dtypes(spec.storage_dtype, spec.compute_dtype, spec.fast)
        parts = build_model(read_model(spec.path, spec.spare), precision, device.torch)
        self.model = ModelRunner(parts, KernelSelector(device.torch), self._before_block, NotImplementedError)  # type: ignore[arg-type]
        self._constants = ConstantCache()
        plain = {name: [each.with_tensors(self.hold) for each in listed] for name, listed in patches.items()}
        parts.store.patch_tensors = dict(self._constants.on_host)
        self.model.set_patches(plain, list(self._constants.on_host))
        parts.store.place(1, None, 1.0, lambda activity: None)
        self._run_cache_bytes = parts.store.held_bytes // 15
        self.join(None)

    def hold(self, value: Any) -> Any:
        """Put a tensor in the constant cache and return its `TensorRef`. Any other value is returned as it is."""
        if not isinstance(value, Tensor):
            return value
        self._constants.on_host[slot := str(len(self._constants.on_host))] = value
        return TensorRef(slot)

    def join(self, transport: Transport | None) -> None:
        """Become rank 0 of the transport's workers, under Ulysses. With None, run alone."""
        self.model.end_run()
        self._mesh = Mesh(transport, self._device.torch, CommStats())

    def step(self, inputs: Mapping[str, Any]) -> Any:
        split = Split(ulysses=self._mesh.world.size)
        call = Execute("", [inputs], split, run_cache_bytes=self._run_cache_bytes)
        self._mesh.stats.reset()
        result = self.model.run(call, self._constants.fetch, self._mesh, print)
        self._device.finish()
        return result

    def _before_block(self, activity: str, peers: slice) -> bool:
        self._device.keep_pace(self._mesh.progress)
        return self._progress.checkpoint(activity, peers)
