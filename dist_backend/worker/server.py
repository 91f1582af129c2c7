"""What a worker does for each request."""

import functools
import os
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ..attention.choice import USUAL_HEAD_DIM, Kernels, candidates
from ..errors import InputError
from ..families import all_families
from ..parallel import links
from ..parallel.mesh import Mesh, find_rendezvous, open_rendezvous
from ..parallel.meter import Meter
from ..pools import ADDRESS_VARIABLE
from ..protocol import messages as m
from ..protocol import precision
from ..protocol.values import Held, map_leaves
from .channel import Channel
from .clock import measure_rates
from .device import Device
from .library import Library
from .progress import Progress, Stop
from .trace import traced


class Server:
    # Set by `Start`, and the last two by `Join`.
    _device: Device
    _kernels: Kernels
    _mesh: Mesh
    _library: Library

    def __init__(self, rank: int, progress: Progress) -> None:
        self._rank, self._progress = rank, progress
        self._meter = Meter()
        self._held: dict[str, torch.Tensor] = {}
        self._report: dict[str, Any] = {}
        self._extras: dict[str, Any] = {}
        self._handlers: dict[type, tuple[Any, str]] = {
            m.Start: (self._start, "opening its device"),
            m.Join: (self._join, "joining the other workers"),
            m.SelfTest: (self._self_test, "testing the links"),
            m.Examine: (self._examine, "measuring the links"),
            m.Count: (self._count, "reading the inputs"),
            m.Clock: (self._clock, "measuring its speed"),
            m.Call: (self._call, "starting a step"),
            m.Transcode: (self._transcode, "starting the VAE"),
            m.Rest: (self._rest, "freeing memory"),
        }
        progress.is_waiting = lambda: self._meter.is_waiting
        all_families()

    def answer(self, channel: Channel, request: int, message: m.Message) -> None:
        handler, place = self._handlers[type(message)]
        self._meter.reset()
        self._progress.begin(request, place)
        if request == m.NO_REPLY:
            handler(message)
        else:
            self._report, self._extras, self._tell = {}, {}, functools.partial(channel.send, request)
            try:
                with torch.no_grad():
                    value = handler(message)
                channel.send(request, m.Done(self._exchanges(), value, self._report, self._extras))
            except Stop:
                channel.send(request, m.Stopped(self._exchanges()))
            except Exception as error:
                channel.send(request, self._failure(error))
        self._meter.is_waiting = False
        self._progress.place = "idle"

    def _exchanges(self) -> int | None:
        return self._meter.exchanges if self._meter.is_comparable else None

    def _failure(self, error: Exception) -> m.Failed:
        text = str(error)
        if isinstance(error, InputError):
            kind = "input"
        else:
            text = f"{type(error).__name__}: {text}"
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or _mentions(
                text, "out of memory", "allocate memory"
            ):
                kind = "memory"
            elif self._meter.is_waiting or isinstance(error, links.LinkError | torch.distributed.DistError):
                kind = "link"
            else:
                kind = "device" if _mentions(text, "cuda error", "hip error", "cublas", "cudnn") else "other"
        return m.Failed(self._exchanges(), kind, text, traceback.format_exc(), self._progress.place)

    def _start(self, message: m.Start) -> tuple[str, int] | None:
        precision.apply(message.precision)
        self._size = len(message.devices)
        self._device = Device(message.devices[self._rank])
        self._kernels = Kernels(self._device.torch)
        self._store = open_rendezvous(os.environ.get(ADDRESS_VARIABLE)) if self._rank == 0 else None
        return None if self._store is None else (self._store.host, self._store.port)

    def _join(self, message: m.Join) -> dict[str, Any]:
        with self._meter.waiting():
            store = self._store or find_rendezvous(message.host, message.port)
            self._mesh = Mesh(store, self._rank, self._size, self._device.torch, self._meter)
        self._progress.cpu_time_counts = not self._device.is_gpu
        self._library = Library(self._device, self._kernels, self._mesh, self._progress)
        self._handlers |= self._library.handlers()
        return self._device.describe()

    def _self_test(self, message: m.SelfTest) -> None:
        if self._size > 1:
            links.self_test(self._mesh.world, self._device.torch)

    def _examine(self, message: m.Examine) -> dict[str, Any]:
        device = self._device.torch
        dtype = torch.float16 if self._device.is_gpu else torch.float32
        names = candidates("sage", device, dtype, biased=False)
        return self._device.describe() | {
            "backend": self._mesh.backend,
            "kernels": {name: self._kernels.problem(name, dtype, USUAL_HEAD_DIM) for name in names},
            "bandwidth": links.measure_bandwidth(self._mesh.world, device),
        }

    def _rest(self, message: m.Rest) -> None:
        self._held = {}
        self._library.rest()
        self._device.give_back()

    def _count(self, message: m.Count) -> tuple[int, dict[str, int]]:
        return self._library[message.model].count(message.inputs)

    def _clock(self, message: m.Clock) -> dict[str, Any]:
        kernel = self._kernels.preferring(message.kernel)
        rates = measure_rates(self._mesh.world, self._device, kernel, getattr(torch, message.dtype), message.machine)
        self._device.give_back()
        return rates

    def _call(self, message: m.Call) -> Any:
        self._held = {slot: self._held[slot] for slot in message.keep} | map_leaves(self._here, message.hold)
        fetch = functools.partial(map_leaves, self._here)
        model, self._meter.is_traced = self._library[message.model], message.is_traced
        work = functools.partial(self._measured, lambda: model.run(message, fetch, self._mesh, self._tell))
        result, trace = traced(work, self._device.is_gpu) if message.is_traced else (work(), None)
        if compiler := self._library.compiler:
            compiler.finish()
        self._report["compiled_graphs"] = compiler.graphs if compiler else 0
        self._extras = {"trace": trace, "measured": model.measured}
        return result

    def _transcode(self, message: m.Transcode) -> Any:
        result = self._measured(lambda: self._library[message.model].run(message, self._mesh))
        self._device.give_back()
        return result

    def _measured(self, work: Callable[[], Any]) -> Any:
        started, resting = time.perf_counter(), self._device.reset_peak()
        result = work()
        self._device.finish()
        waited, peak = self._meter.wait_seconds(), self._device.peak()
        self._report = {
            "compute_seconds": time.perf_counter() - started - waited,
            "wait_seconds": waited,
            "sent_bytes": self._meter.sent_bytes,
            "peak_bytes": peak,
            "activation_bytes": peak - resting,
        }
        return result

    def _here(self, value: Any) -> Any:
        if isinstance(value, Held):
            return self._held[value.slot]
        return value.to(self._device.torch) if isinstance(value, torch.Tensor) else value


def _mentions(text: str, *phrases: str) -> bool:
    return any(phrase in text.lower() for phrase in phrases)
