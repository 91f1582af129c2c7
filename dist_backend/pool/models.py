"""The models that one crew has: loading them, fitting them on the devices, and choosing which must leave."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch

from ..placement import Footprint, Placement, Speeds, asked_for, choose
from ..plan import Plan
from ..protocol import messages as m
from ..protocol.values import dtype_name, map_leaves
from ..weights.header import short_name
from ..weights.patches import Patches
from .crew import Crew, Poll
from .logs import log
from .model import ModelSpec
from .patching import SentPatches

# (devices, the bytes wanted free on each): the parent process frees what it can of its own.
MakeRoom = Callable[[Sequence[str], int], None]

# What a file that RAM cannot cache is assumed to be read at: a modest SSD.
_DISK_BYTES_A_SECOND = 1e9


@dataclass
class _Model:
    family: str
    footprint: Footprint
    patches: SentPatches
    # None while it is off the devices, or only partly on them.
    placement: Placement | None = None
    # On the fullest device.
    weight_bytes: int = 0
    # The plan that the placement was chosen for, in this run.
    plan: Plan | None = None
    # This run's calls, by their shapes, and the most tokens that a worker has in any of them.
    shapes: set[str] = field(default_factory=set)
    tokens: int = 0


class Models:
    def __init__(self, crew: Crew, poll: Poll, make_room: MakeRoom) -> None:
        self._crew, self._poll, self._make_room = crew, poll, make_room
        # Least recently used first. It is replaced and never changed, because other threads read it.
        self._models: dict[ModelSpec, _Model] = {}
        self._speeds: Speeds | None = None
        self.is_loading = False

    @property
    def specs(self) -> list[ModelSpec]:
        return list(self._models)

    @property
    def weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in self._models.values())

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "name": short_name(spec.path),
                "dtype": dtype_name(spec.compute_dtype),
                "family": model.family,
                "weight_bytes": model.weight_bytes,
                "fsdp": model.placement.shards if model.placement else None,
                "offloaded": 1 - model.placement.kept if model.placement else 1.0,
                "patched_weights": len(model.patches.current or {}),
            }
            for spec, model in self._models.items()
        ]

    def prepare(self, spec: ModelSpec, plan: Plan, patches: Patches, inputs: Mapping[str, Any] | None) -> None:
        """Make the model ready for a call. `inputs` are a forward's, which say how much room it needs."""
        started = time.monotonic()
        try:
            model = self._models.get(spec) or self._load(spec, plan)
            self._models = {other: each for other, each in self._models.items() if other != spec} | {spec: model}
            before, repatched = model.placement, not model.patches.has(patches)
            if repatched:
                self.is_loading, model.placement = True, None
                for message in model.patches.change_to(patches):
                    self._ask(message, plan)
            grew = inputs is not None and self._count(spec, model, plan, inputs)
            if model.placement and model.plan == plan and not grew:
                return
            placement = self._fit(spec, model, plan, before)
            if placement != model.placement:
                self._place(spec, model, plan, placement)
            model.plan = plan
        finally:
            self.is_loading = False
        if placement != before:
            name, dtype = short_name(spec.path), dtype_name(spec.compute_dtype)
            log.info("Parallel DiT: loaded %s as %s, %s, in %.1f s", name, dtype, placement, time.monotonic() - started)

    def rest(self, patience: float) -> None:
        for spec, model in self._models.items():
            if model.plan and model.plan.offload == "model":
                self._evict(spec, patience)
            model.plan, model.shapes = None, set()

    def vacate(self, wanted: float, patience: float, spare: ModelSpec | None = None) -> int:
        """Take models off the devices, least recently used first, until each has `wanted` more bytes free."""
        freed = 0
        for spec, model in self._models.items():
            if freed < wanted and spec != spare and (model.placement or model.weight_bytes):
                freed += model.weight_bytes
                self._evict(spec, patience)
        return freed

    def unload(self, spec: ModelSpec) -> None:
        self._models = {other: each for other, each in self._models.items() if other != spec}
        self._crew.tell(m.Unload(spec.key))

    def _ask(self, message: m.Message, plan: Plan) -> list[Any]:
        return [answer.value for answer in self._crew.ask(message, plan.patience, self._poll)]

    def _load(self, spec: ModelSpec, plan: Plan) -> _Model:
        self.is_loading = True
        for replaced in [old for old in self._models if old.path == spec.path and old.stamp != spec.stamp]:
            self.unload(replaced)
        dtypes = dtype_name(spec.storage_dtype), dtype_name(spec.compute_dtype)
        try:
            load = m.Load(spec.key, spec.path, spec.stamp, *dtypes, list(spec.fast), spec.triton, plan.kernel)
            family, sizes = self._ask(load, plan)[0]
        except BaseException:
            # Some ranks may have finished.
            self.unload(spec)
            raise
        return _Model(family, Footprint(**sizes), SentPatches(spec.key))

    def _count(self, spec: ModelSpec, model: _Model, plan: Plan, inputs: Mapping[str, Any]) -> bool:
        """Note how many tokens each worker will have. True if the model needs fitting again."""
        shapes = repr(map_leaves(lambda value: value.shape if isinstance(value, torch.Tensor) else None, dict(inputs)))
        if shapes in model.shapes:
            return False
        tokens = -(-self._ask(m.Count(spec.key, dict(inputs)), plan)[0] // len(plan.devices))
        # Until a run's first forward, the last run's size is the best guess.
        changed = tokens > model.tokens or not model.shapes
        model.tokens = tokens if changed else model.tokens
        model.shapes.add(shapes)
        return changed

    def _fit(self, spec: ModelSpec, model: _Model, plan: Plan, before: Placement | None) -> Placement:
        footprint, activations = model.footprint, model.tokens * model.footprint.token
        if footprint.unpacking:
            # Patches on quantised weights are kept beside them.
            footprint = replace(footprint, movable=footprint.movable + model.patches.nbytes)
        asked = asked_for(plan)
        self._make_room(plan.devices, asked.bytes_needed(footprint) + activations - model.weight_bytes)
        free = min(self._ask(m.Survey(), plan)) - activations
        placement = choose(plan, footprint, free + self.weight_bytes, lambda: self._measure(spec, footprint, plan))
        if placement not in (asked, before):
            log.info(
                "Parallel DiT: %s needs %.2f GB on each device at this size and %.2f GB is free, so it will be %s.",
                short_name(spec.path),
                (asked.bytes_needed(footprint) + activations) / 1e9,
                (free + activations + self.weight_bytes) / 1e9,
                placement,
            )
        self.vacate(placement.bytes_needed(footprint) - model.weight_bytes - free, plan.patience, spare=spec)
        return placement

    def _measure(self, spec: ModelSpec, footprint: Footprint, plan: Plan) -> Speeds:
        if self._speeds is None:
            self._speeds = Speeds(*map(min, zip(*self._ask(m.Gauge(spec.key), plan), strict=True)))
        if footprint.movable > psutil.virtual_memory().available:
            return replace(self._speeds, host=min(self._speeds.host, _DISK_BYTES_A_SECOND))
        return self._speeds

    def _place(self, spec: ModelSpec, model: _Model, plan: Plan, placement: Placement) -> None:
        self.is_loading, model.placement = True, None
        try:
            model.weight_bytes = max(self._ask(m.Place(spec.key, placement.shards, placement.kept), plan))
        except BaseException:
            if not model.weight_bytes:
                # Otherwise a part of it would stay on the devices, uncounted.
                self.unload(spec)
            raise
        model.placement = placement

    def _evict(self, spec: ModelSpec, patience: float) -> None:
        model = self._models[spec]
        model.placement, model.weight_bytes = None, 0
        self._crew.ask(m.Evict(spec.key), patience, lambda: None)
        log.info("Parallel DiT: %s left the devices", short_name(spec.path))
