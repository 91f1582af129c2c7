"""One executor's models: loading them, fitting them on the devices, and choosing which to evict."""

import math
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import psutil
import torch
from torch import Tensor

from ..planning.placement import Footprint, Placement, TransferSpeeds, choose_placement, requested_placement
from ..planning.plan import Plan
from ..protocol import messages as m
from ..protocol.codec import dtype_name
from ..weights.copies import digest_of, size_of
from ..weights.header import short_name
from ..weights.model_spec import ModelSpec
from .executor import Executor, Poll
from .logs import log

# (devices, the bytes wanted free on each): the parent process frees what it can of its own.
MakeRoom = Callable[[Sequence[str], int], None]

# The assumed read speed of a file that is too large for RAM to cache: a modest SSD's.
_DISK_BYTES_A_SECOND = 1e9


@dataclass
class LoadedModel:
    spec: ModelSpec
    # The name of its class.
    name: str
    footprint: Footprint
    patched_weights: int = 0
    # That of the last call, which a node may have changed from the loader's.
    dtype: torch.dtype | None = None
    # None while it is off the devices, or only partly on them.
    placement: Placement | None = None
    # The last placement that was logged.
    announced: Placement | None = None
    # What the weights take on each rank's device. Empty while none has any.
    held: Sequence[int] = ()
    # The plan that the placement was chosen for, in this run.
    plan: Plan | None = None
    # The most bytes that this run's activations need, or until its first forward the last run's.
    activations: int = 0
    is_sized: bool = False
    # The bytes that the placement leaves for activations.
    room: int = 0
    # Differs each time that the model is loaded.
    identity: object = field(default_factory=object)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.dtype or self.spec.compute_dtype

    @property
    def weight_bytes(self) -> int:
        """On the fullest device."""
        return max(self.held, default=0)

    def held_on(self, rank: int) -> int:
        return self.held[rank] if self.held else 0


class ModelManager:
    def __init__(self, executor: Executor, poll: Poll, make_room: MakeRoom) -> None:
        self._executor, self._poll, self._make_room = executor, poll, make_room
        # Least recently used first. It is replaced and never changed, because other threads read it.
        self.loaded: dict[ModelSpec, LoadedModel] = {}
        self._speeds: TransferSpeeds | None = None
        # The name of the model that is being loaded, if one is.
        self.loading: str | None = None

    @property
    def held(self) -> list[int]:
        """By rank, the bytes of all the models' weights."""
        models = self.loaded.values()
        return [sum(model.held_on(rank) for model in models) for rank in range(len(self._executor.devices))]

    def open_engine(self, spec: ModelSpec, name: str, message: m.OpenEngine, plan: Plan) -> LoadedModel:
        """Have the workers make an engine for the model, which becomes the most recently used."""
        if (model := self.loaded.get(spec)) is None:
            with self.loading_of(spec):
                if message.file and plan.machines:
                    path = message.file[0]
                    self.ask(m.FindCopy(path, os.path.basename(path), size_of(path), digest_of(path, self._poll)), plan)
                self.finish(message, plan)
            model = LoadedModel(spec, name, Footprint(0, 0, 0, 0, 0))
        return self._used(model)

    def open_upscaler(self, spec: ModelSpec, weights: Mapping[str, Tensor], plan: Plan) -> LoadedModel:
        """As `open_engine`, for an upscale model. Its weights are sent only if the workers lack them."""
        if (model := self.loaded.get(spec)) is None:
            with self.loading_of(spec):
                info = self.finish(m.LoadUpscaler(spec.key, weights), plan)[0]
            model = LoadedModel(spec, info.name, info.footprint)
        return self._used(model)

    def _used(self, model: LoadedModel) -> LoadedModel:
        self.loaded = {other: each for other, each in self.loaded.items() if other != model.spec} | {model.spec: model}
        return model

    def _free_for(self, model: LoadedModel, plan: Plan, weights: int) -> list[int]:
        """Have the parent make room for those bytes of the model, and return each rank's free bytes."""
        lacking: dict[int, list[str]] = {}
        for device in plan.local_devices:
            held = min(model.held_on(rank) for rank, each in enumerate(plan.devices) if each == device)
            lacking.setdefault(weights - held, []).append(device)
        for wanted, devices in lacking.items():
            self._make_room(tuple(devices), wanted + model.activations)
        return self.ask(m.GetFreeMemory(), plan)

    def _spare(self, model: LoadedModel, plan: Plan, free: Sequence[int], weights: int) -> int:
        """Have other models give way to those bytes and the activations. Returns what is left on the fullest device."""
        short = [weights + model.activations - model.held_on(rank) - each for rank, each in enumerate(free)]
        return min(map(operator.sub, self.vacate(short, plan.patience, spare=model.spec), short))

    def ready(self, model: LoadedModel, plan: Plan, activations: int) -> None:
        """Put the weights on the devices, with room beside them for `activations` bytes."""
        started = time.monotonic()
        if activations > model.activations or not model.is_sized:
            model.activations, model.is_sized = activations, True
        elif model.placement and model.plan == plan:
            return
        placement = self._fit(model, plan)
        if placement != model.placement:
            with self.loading_of(model.spec):
                self._place(model, plan, placement)
        model.plan = plan
        if placement != model.announced:
            model.announced = placement
            name, dtype = short_name(model.spec.path), dtype_name(model.compute_dtype)
            log.info("Parallel DiT: loaded %s as %s, %s, in %.1f s", name, dtype, placement, time.monotonic() - started)

    def capacity(self, free: Sequence[int]) -> int:
        """What the fullest device would have free with no model on it, beyond what a worker leaves unused."""
        return max(0, min(map(operator.add, free, self.held)))

    def choose_placement(self, plan: Plan, footprint: Footprint, room: int) -> Placement:
        return choose_placement(plan, footprint, room, lambda: self._measure(footprint, plan))

    def end_run(self, spec: ModelSpec, patience: float) -> None:
        model = self.loaded[spec]
        if model.plan and model.plan.offload == "model":
            self._evict(model, [math.inf] * len(self._executor.devices), patience)
        model.plan, model.is_sized = None, False

    def vacate(self, wanted: Sequence[float], patience: float, spare: ModelSpec | None = None) -> list[int]:
        """Free each rank's `wanted` bytes and little more, of the least recently used models. Returns those freed."""
        before = self.held
        for model in self.loaded.values():
            left = [each - was + now for each, was, now in zip(wanted, before, self.held, strict=True)]
            if model.spec != spare and any(each > 0 and model.held_on(rank) for rank, each in enumerate(left)):
                self._evict(model, left, patience)
        return list(map(operator.sub, before, self.held))

    def unload(self, spec: ModelSpec) -> None:
        self.loaded = {other: each for other, each in self.loaded.items() if other != spec}
        self._executor.tell(m.Unload(spec.key))

    def ask(self, message: m.Request[m.Result], plan: Plan) -> list[m.Result]:
        return self._executor.call(message, plan.patience, self._poll)

    def finish(self, message: m.Request[m.Result], plan: Plan) -> list[m.Result]:
        """As `ask`, for a short request that cannot be cancelled."""
        return self._executor.call(message, plan.patience, lambda: None)

    @contextmanager
    def loading_of(self, spec: ModelSpec) -> Iterator[None]:
        self.loading = short_name(spec.path)
        try:
            yield
        finally:
            self.loading = None

    def _fit(self, model: LoadedModel, plan: Plan) -> Placement:
        footprint, activations = model.footprint, model.activations
        asked = requested_placement(plan, footprint)
        free = self._free_for(model, plan, asked.bytes_needed(footprint))
        placement = self.choose_placement(plan, footprint, self.capacity(free) - activations)
        if placement not in (asked, model.announced):
            log.info(
                "Parallel DiT: %s needs %.2f GB on each device at this size, with room for %.2f GB, so it will be %s.",
                short_name(model.spec.path),
                (asked.bytes_needed(footprint) + activations) / 1e9,
                self.capacity(free) / 1e9,
                placement,
            )
        model.room = activations + self._spare(model, plan, free, placement.bytes_needed(footprint))
        return placement

    def _measure(self, footprint: Footprint, plan: Plan) -> TransferSpeeds:
        if self._speeds is None:
            ranks = self.ask(m.MeasureTransfers(), plan)
            self._speeds = TransferSpeeds(min(each.link for each in ranks), min(each.host for each in ranks))
        if footprint.movable > psutil.virtual_memory().available:
            return replace(self._speeds, host=min(self._speeds.host, _DISK_BYTES_A_SECOND))
        return self._speeds

    def _place(self, model: LoadedModel, plan: Plan, placement: Placement) -> None:
        model.placement = None
        model.held = self.ask(m.PlaceWeights(model.spec.key, placement), plan)
        model.placement = placement

    def _evict(self, model: LoadedModel, wanted: Sequence[float], patience: float) -> None:
        before, name, model.placement = model.held, short_name(model.spec.path), None
        # A byte more than it has tells a worker to keep nothing.
        sizes = [math.ceil(min(max(each, 0), model.held_on(rank) + 1)) for rank, each in enumerate(wanted)]
        model.held = self._executor.call(m.Evict(model.spec.key, sizes), patience, lambda: None)
        if not model.weight_bytes:
            model.announced = None
            log.info("Parallel DiT: %s left the devices", name)
            return
        changes = zip(self._executor.devices, before, model.held, strict=True)
        left = ", ".join(f"{(was - now) / 1e9:.2f} GB on {device}" for device, was, now in changes if was > now)
        log.info("Parallel DiT: %s gave up %s", name, left)
