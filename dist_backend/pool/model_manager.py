"""One executor's models: loading them, fitting them on the devices, and choosing which to evict."""

import functools
import math
import operator
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..errors import name_size
from ..planning.advice import Devices
from ..planning.cost import Rates
from ..planning.placement import Footprint, Placement, Room, by_device, requested_placement, require_stages
from ..planning.placement_choice import Demand, Fit, Placer
from ..planning.plan import Plan
from ..protocol import messages as m
from ..protocol.codec import dtype_name
from ..weights.copies import digest_of, size_of
from ..weights.header import short_name
from ..weights.model_spec import ModelSpec
from .executor import Executor, Poll
from .host_memory import HostMemory, Neighbour, Neighbours
from .logs import log
from .measurements import Measurements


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
    # What it was chosen for: the most that this run has asked, or until its first forward what the last run did.
    demand: Demand = Demand(0, 1)  # noqa: RUF009
    # By rank, the bytes that the placement was expected to take, and those that it leaves for activations.
    expected: Sequence[int] = ()
    rooms: Sequence[float] = ()
    # A VAE or an upscale model.
    is_helper: bool = False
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
    def __init__(self, executor: Executor, poll: Poll, host: HostMemory) -> None:
        self._executor, self._poll, self._host = executor, poll, host
        # Least recently used first. It is replaced and never changed, because other threads read it.
        self.loaded: dict[ModelSpec, LoadedModel] = {}
        self.measurements = Measurements(self.ask)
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
            model = LoadedModel(spec, info.name, info.footprint, is_helper=True)
        return self._used(model)

    def _used(self, model: LoadedModel) -> LoadedModel:
        self.loaded = {other: each for other, each in self.loaded.items() if other != model.spec} | {model.spec: model}
        return model

    def ready(self, model: LoadedModel, plan: Plan, demand: Demand) -> None:
        """Put the weights on the devices, with room beside them for the activations."""
        started, known = time.monotonic(), model.demand
        if model.plan and known.activations * known.share >= demand.activations * demand.share:
            demand = replace(demand, activations=known.activations, share=known.share, jobs=known.jobs)
        if model.placement and model.plan == plan:
            # A trace matters only where there was a choice.
            is_as_asked = not plan.automatic or model.placement == requested_placement(plan, model.footprint)
            if (replace(demand, shape=known.shape, work=known.work) if is_as_asked else demand) == known:
                return
        require_stages(plan, len(model.footprint.blocks), name := short_name(model.spec.path))
        model.demand = demand
        if (placement := self._fit(model, plan)) != model.placement:
            with self.loading_of(model.spec):
                self._place(model, plan, placement)
        model.plan = plan
        if placement != model.announced:
            model.announced, dtype = placement, dtype_name(model.compute_dtype)
            log.info("Parallel DiT: loaded %s as %s, %s, in %.1f s", name, dtype, placement, time.monotonic() - started)

    def devices(self, plan: Plan, dtype: torch.dtype) -> Devices:
        sizes = self._sizes(self.ask(m.GetFreeMemory(), plan))
        return Devices(sizes, self.measurements.rates(dtype, plan), self.measurements.links(plan))

    def end_run(self, spec: ModelSpec, patience: float) -> None:
        model = self.loaded[spec]
        if model.plan and model.plan.offload == "model":
            self._evict(model, [math.inf] * len(self._executor.devices), patience)
        model.plan = None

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
        def rates() -> Rates:
            return self.measurements.rates(model.compute_dtype, plan)

        links = functools.cache(functools.partial(self.measurements.links, plan))
        placer = Placer(plan, model.footprint, model.demand, rates, links, model.placement or model.announced)
        neighbours = self._host.neighbours(model.spec) if not model.is_helper and plan.offload == "none" else None
        # Everything stays loaded if it can, and otherwise at least the workers' own models.
        fit, why = None, " beside the prompt's other models"
        if neighbours:
            memory = self._make_room(model, plan, spares_neighbours=True)
            rooms, fit = self._beside(neighbours, placer, memory)
        if fit is None:
            memory = self._make_room(model, plan, spares_neighbours=False)
        if fit is None and neighbours and neighbours.on_workers:
            rooms, fit = self._beside(neighbours._replace(by_device={}), placer, memory)
        if fit is None:
            rooms, why = list(map(Room, self._sizes(memory))), ""
            fit = placer.choose(rooms)
        placement, asked = fit.placement, requested_placement(plan, model.footprint)
        if placement not in (asked, model.announced):
            each = model.demand.activations * model.demand.share
            log.info(
                "Parallel DiT: %s needs %s on each device at this size, and there is room for %s%s, so it will be %s.",
                short_name(model.spec.path),
                _named(asked.bytes_needed(model.footprint, rank) + each for rank in asked.ranks),
                _named(room.for_weights(each) + each for room in rooms),
                why,
                placement,
            )
        model.expected = [placement.bytes_needed(model.footprint, rank) for rank in asked.ranks]
        free = [min(each.free, each.limit - held) for each, held in zip(memory, self.held, strict=True)]
        needs = map(operator.add, model.expected, fit.activations)
        short = [needed - model.held_on(rank) - free[rank] for rank, needed in enumerate(needs)]
        # The least recently used models give way.
        freed = self.vacate(
            [each * (rank in placement.ranks) for rank, each in enumerate(short)], plan.patience, model.spec
        )
        model.rooms = [each + freed[rank] - short[rank] for rank, each in enumerate(fit.activations)]
        return placement

    def _beside(
        self, neighbours: Neighbours, placer: Placer, memory: Sequence[m.FreeMemory]
    ) -> tuple[list[Room], Fit | None]:
        plan = placer.plan
        found = [
            neighbours.by_device.get(each, Neighbour()) if not plan.machines else Neighbour() for each in plan.devices
        ]
        helpers = (each.demand.activations * each.demand.share for each in self.loaded.values() if each.is_helper)
        working, share = max(helpers, default=0), 1 / (1 + neighbours.on_workers)
        emptied = self._sizes(memory, [each.loaded for each in found])
        sizes = self._sizes(memory, [each.loaded - each.weights for each in found])
        rooms = [
            Room(size, min(each.ceiling, size - max(working, each.working)), share)
            for size, each in zip(sizes, found, strict=True)
        ]
        others = sum(each.weights for each in found) + neighbours.on_workers * placer.footprint.movable
        return rooms, placer.beside_others(rooms, list(map(Room, emptied)), others)

    def _make_room(self, model: LoadedModel, plan: Plan, spares_neighbours: bool) -> list[m.FreeMemory]:
        """Have the host make room for the model as it was asked for, and return what each rank then has."""
        asked, lacking = requested_placement(plan, model.footprint), dict[int, list[str]]()
        for device in plan.local_devices:
            ranks = (rank for rank, each in enumerate(plan.devices) if each == device)
            wanted = max(asked.bytes_needed(model.footprint, rank) - model.held_on(rank) for rank in ranks)
            lacking.setdefault(wanted + int(model.demand.activations * model.demand.share), []).append(device)
        for wanted, devices in lacking.items():
            self._host.make_room(tuple(devices), wanted, spares_neighbours)
        return self.ask(m.GetFreeMemory(), plan)

    def _sizes(self, memory: Sequence[m.FreeMemory], more: Sequence[float] = ()) -> list[float]:
        """What each worker could have with no model on its device, if the host freed `more`."""
        sums = zip(memory, self.held, more or [0] * len(memory), strict=True)
        return [max(0, min(each.limit, each.free + held + extra)) for each, held, extra in sums]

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
        left = ", ".join(f"{name_size(was - now)} on {device}" for device, was, now in changes if was > now)
        log.info("Parallel DiT: %s gave up %s", name, left)


def _named(sizes: Iterable[float]) -> str:
    return by_device(name_size(each) for each in sizes)
