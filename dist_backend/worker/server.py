"""What a worker does for each request."""

import functools
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from .. import system
from ..attention.candidates import suitable
from ..attention.choice import USUAL_HEAD_DIM, Kernels
from ..errors import InputError
from ..families import all_families
from ..parallel import links
from ..parallel.mesh import Mesh
from ..parallel.meter import Meter
from ..protocol import messages as m
from ..protocol import precision
from ..transport.connect import Endpoint
from ..transport.interface import LinkError
from .channel import Channel
from .clock import measure_rates
from .device import Device
from .held import HeldTensors
from .library import Library
from .progress import Progress, Stop
from .trace import traced

_TORCH_LINK_ERRORS = (torch.distributed.DistError,) if torch.distributed.is_available() else ()


class Server:
    # Set by `Start`, and the last two by `Join`.
    _device: Device
    _kernels: Kernels
    _endpoint: Endpoint
    _mesh: Mesh
    _library: Library

    def __init__(self, rank: int, progress: Progress, channel: Channel) -> None:
        self._rank, self._progress, self._channel = rank, progress, channel
        self._meter = Meter()
        self._held = HeldTensors()
        self._report: dict[str, Any] = {}
        self._extras: dict[str, Any] = {}
        self._handlers: dict[type, tuple[Any, str]] = {
            m.Start: (self._start, "opening its device"),
            m.SetPrecision: (lambda message: precision.apply(message.precision), "setting its precision"),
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

    def answer(self, request: int, message: m.Message) -> None:
        channel, (handler, place) = self._channel, self._handlers[type(message)]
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
            elif self._meter.is_waiting or isinstance(error, (LinkError, *_TORCH_LINK_ERRORS)):
                kind = "link"
            else:
                kind = "device" if _mentions(text, "cuda error", "hip error", "cublas", "cudnn") else "other"
        return m.Failed(self._exchanges(), kind, text, traceback.format_exc(), self._progress.place)

    def _start(self, message: m.Start) -> dict[str, Any]:
        precision.apply(message.precision)
        self._device = Device(message.devices[self._rank])
        choosing = functools.partial(self._progress.compiling, "choosing an attention kernel")
        self._kernels = Kernels(self._device.torch, self._channel.agree_on_kernel, choosing)
        self._endpoint = Endpoint(
            message.transport, self._rank, message.devices, message.peer_to_peer, message.rendezvous_file
        )
        return {"address": self._endpoint.address, "free_shm": system.free_shm_bytes()}

    def _join(self, message: m.Join) -> dict[str, Any]:
        transport = self._meter.wait(lambda: self._endpoint.connect(message.addresses))
        self._mesh = Mesh(transport, self._device.torch, self._meter)
        self._progress.cpu_time_counts = not self._device.is_gpu
        self._library = Library(self._device, self._kernels, self._mesh, self._progress)
        self._handlers |= self._library.handlers()
        return self._device.describe()

    def _self_test(self, message: m.SelfTest) -> None:
        if self._mesh.world.size > 1:
            links.self_test(self._mesh.world, self._device.torch)

    def _examine(self, message: m.Examine) -> dict[str, Any]:
        device = self._device.torch
        dtype = torch.float16 if self._device.is_gpu else torch.float32
        names = suitable(device, dtype, is_biased=False)
        return self._device.describe() | {
            "backend": self._mesh.backend,
            "free_shm": system.free_shm_bytes(),
            "precision": precision.read(),
            "kernels": {name: self._kernels.problem(name, dtype, USUAL_HEAD_DIM) for name in names},
            "bandwidth": links.measure_bandwidth(self._mesh.world, device),
        }

    def _rest(self, message: m.Rest) -> None:
        self._held = HeldTensors()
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
        self._held.update(message.keep, message.hold)
        self._kernels.used.clear()
        model, self._meter.is_traced = self._library[message.model], message.is_traced
        work = functools.partial(self._measured, lambda: model.run(message, self._held.fetch, self._mesh, self._tell))
        result, trace = traced(work, self._device.is_gpu) if message.is_traced else (work(), None)
        if compiler := self._library.compiler:
            compiler.finish()
        self._report["compiled_graphs"] = compiler.graphs if compiler else 0
        self._report["kernels"] = sorted(self._kernels.used)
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


def _mentions(text: str, *phrases: str) -> bool:
    return any(phrase in text.lower() for phrase in phrases)
