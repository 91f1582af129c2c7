"""Rank 0's work on a ComfyUI model, in this process and with no other worker. Only its timing means anything."""

import logging
from typing import Any

import torch

from ...dist_backend.attention.choice import KernelSelector
from ...dist_backend.parallel.mesh import Mesh
from ...dist_backend.parallel.stats import CommStats
from ...dist_backend.parallel.transport.interface import Transport
from ...dist_backend.planning.cost import Split
from ...dist_backend.planning.placement import Placement
from ...dist_backend.protocol import messages as m
from ...dist_backend.worker.device import Device
from ...dist_backend.worker.engines import EngineRegistry
from ...dist_backend.worker.progress import Progress

_KEY = "timed"


class EngineRank:
    """A step is all that a worker does for a call, with its search for changes."""

    def __init__(
        self, patcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any], transport: Transport | None
    ) -> None:
        from ...nodes.native.calls import Call, Randomness, Weights, tree_of
        from ...nodes.native.engine import ComfyEngine
        from ...nodes.native.mirror.heap import Heap
        from ...nodes.native.mirror.update import Writer

        device, model = Device(str(patcher.load_device)), patcher.model.diffusion_model
        self._device = device
        self._mesh = mesh = Mesh(transport, device.torch, CommStats())
        parts = device, KernelSelector(device.torch), mesh, Progress()
        self._registry = EngineRegistry(lambda on, message: ComfyEngine(on), *parts, NotImplementedError)  # type: ignore[arg-type]
        self._registry.open(m.OpenEngine(_KEY, ""))
        options: Any = next((each for each in args if isinstance(each, dict)), None)
        kwargs = kwargs if options is not None else {"transformer_options": {}} | kwargs
        options, randomness = kwargs.get("transformer_options", options), Randomness.read(device.torch)
        loading = patcher.model.manual_cast_dtype, type(patcher), (), patcher.is_dynamic()
        weights = Weights(model, (), tree_of(model), dict(patcher.patches), {}, *loading, ())
        (heap := Heap(device.torch, is_worker=False)).set_weights(model.parameters())
        writer = Writer(heap)
        for value in (
            weights,
            (Call("_forward", args, tuple(kwargs.items()), options, 1, None, (), randomness, None, logging.INFO),),
            None,
        ):
            writer.value(value)
        pickled, blobs = writer.finish()
        update = m.UpdateEngine(_KEY, 1, torch.frombuffer(bytearray(pickled), dtype=torch.uint8))
        self._registry.update(update, blobs)
        self._registry.place(m.PlaceWeights(_KEY, Placement([1] * mesh.world.size)))
        self._call = m.CallEngine(_KEY, Split(ulysses=mesh.world.size), run_cache_bytes=2**20)

    def step(self) -> object:
        self._mesh.stats.reset()
        answer = self._registry.call(self._call)
        self._device.finish()
        return answer
