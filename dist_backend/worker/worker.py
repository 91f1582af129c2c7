"""What a worker does for each request."""

import functools
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.profiler import ProfilerActivity, profile

from ..attention.candidates import suitable
from ..attention.choice import USUAL_HEAD_DIM, KernelSelector
from ..errors import InputError, UnsupportedError
from ..parallel import links
from ..parallel.mesh import Mesh
from ..parallel.stats import CommStats
from ..parallel.transport.connect import Endpoint
from ..parallel.transport.interface import LinkError
from ..planning.cost import Rates
from ..protocol import messages as m
from ..protocol import precision
from ..protocol.codec import Message
from ..utils import system
from ..utils.devices import as_seen_by
from .channel import Channel
from .constants import ConstantCache
from .device import Device, is_out_of_memory
from .engines import OpenEngine
from .probes import measure_rates
from .progress import Progress, Stop
from .registry import ModelRegistry

_FOR_ENGINES = m.OpenEngine, m.UpdateEngine, m.PlaceWeights, m.CallEngine
_LINK_ERRORS = (LinkError, torch.distributed.DistError) if torch.distributed.is_available() else (LinkError,)


class Worker:
    # Set by `Start`, and the last two by `Join`.
    _device: Device
    _kernels: KernelSelector
    _endpoint: Endpoint
    _mesh: Mesh
    _models: ModelRegistry

    def __init__(self, rank: int, progress: Progress, channel: Channel, open_engine: OpenEngine) -> None:
        self._rank, self._progress, self._channel, self._open_engine = rank, progress, channel, open_engine
        self._stats = CommStats()
        self._constants = ConstantCache()
        self._handlers: dict[type, tuple[Any, str]] = {
            m.Start: (self._start, "opening its device"),
            m.SetPrecision: (lambda message: precision.apply(message.precision), "setting its precision"),
            m.Join: (self._join, "joining the other workers"),
            m.SelfTest: (self._self_test, "testing the links"),
            m.Diagnose: (self._diagnose, "measuring the links"),
            m.MeasureRates: (self._measure_rates, "measuring its speed"),
            m.UpdateEngine: (self._update_engine, "receiving a model"),
            m.CallEngine: (self._call_engine, "starting a step"),
            m.Upscale: (self._upscale, "starting the upscale model"),
            m.EndRun: (self._end_run, "freeing memory"),
        }
        progress.is_waiting = lambda: self._stats.is_waiting

    def serve(self) -> NoReturn:
        while True:
            self._answer(*self._channel.next_request())

    def _answer(self, request: int, message: Message) -> None:
        channel, (handler, activity) = self._channel, self._handlers[type(message)]
        self._stats.reset()
        self._progress.begin(request, activity)
        if request == m.NO_REPLY:
            handler(message)
        else:
            self._step = m.StepStats()
            try:
                with torch.no_grad():
                    value = handler(message)
                channel.send(request, m.Done(self._exchanges(), value, self._step))
            except Stop:
                channel.send(request, m.Stopped(self._exchanges()))
            except Exception as error:
                channel.send(request, self._failure(error, isinstance(message, _FOR_ENGINES)))
        self._stats.is_waiting = False
        self._progress.activity = "idle"

    def _exchanges(self) -> int | None:
        return self._stats.exchanges if self._stats.is_comparable else None

    def _failure(self, error: Exception, is_engine: bool) -> m.Failed:
        text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        kind: Any = "device" if isinstance(error, torch.AcceleratorError) else "other"
        if isinstance(error, InputError):
            kind = "unsupported" if isinstance(error, UnsupportedError) else "input"
        elif is_out_of_memory(error):
            kind = "memory"
        elif self._stats.is_waiting or isinstance(error, _LINK_ERRORS):
            kind = "link"
        if is_engine and kind in ("input", "other"):
            kind, text = "engine", text if kind == "input" else f"code that fails in the workers ({text[:300]})"
        return m.Failed(self._exchanges(), kind, text, traceback.format_exc(), self._progress.activity)

    def _start(self, message: m.Start) -> m.Started:
        precision.apply(message.precision)
        devices = as_seen_by(message.devices, self._rank)
        self._device, self._name = Device(devices[self._rank]), message.devices[self._rank]
        choosing = functools.partial(self._progress.compiling, "choosing an attention kernel")
        self._kernels = KernelSelector(self._device.torch, self._channel.agree_on_kernel, choosing)
        self._endpoint = Endpoint(message.transport, self._rank, devices, message.peer_to_peer, message.rendezvous_file)
        return m.Started(self._endpoint.address, system.free_shm_bytes())

    def _join(self, message: m.Join) -> m.Hardware:
        transport = self._stats.wait(lambda: self._endpoint.connect(message.addresses))
        self._mesh = Mesh(transport, self._device.torch, self._stats)
        self._progress.cpu_time_counts = not self._device.is_gpu
        self._models = ModelRegistry(
            self._open_engine, self._device, self._kernels, self._mesh, self._progress, self._name
        )
        self._handlers |= self._models.handlers()
        return self._device.describe()

    def _self_test(self, message: m.SelfTest) -> None:
        if self._mesh.world.size > 1:
            links.self_test(self._mesh.world, self._device.torch)

    def _diagnose(self, message: m.Diagnose) -> m.Diagnosis:
        device = self._device.torch
        dtype = torch.float16 if self._device.is_gpu else torch.float32
        names = suitable(device, dtype)
        return m.Diagnosis(
            **vars(self._device.describe()),
            backend=self._mesh.backend,
            free_shm=system.free_shm_bytes(),
            precision=precision.read(),
            kernels={name: self._kernels.problem(name, dtype, USUAL_HEAD_DIM) for name in names},
            bandwidth=links.measure_bandwidth(self._mesh.world, device),
        )

    def _end_run(self, message: m.EndRun) -> None:
        self._constants = ConstantCache()
        self._models.engines.end_run()
        self._device.give_back()

    def _measure_rates(self, message: m.MeasureRates) -> Rates:
        kernel = self._kernels.preferring(message.kernel)
        rates = measure_rates(self._mesh.world, self._device, kernel, message.dtype, message.machine_size)
        self._device.give_back()
        return rates

    def _update_engine(self, message: m.UpdateEngine) -> m.EngineWeights | None:
        self._constants.update(message.keep, message.hold)
        return self._models.engines.update(message, list(map(self._constants.fetch, message.blobs)))

    def _call_engine(self, message: m.CallEngine) -> m.EngineAnswer | m.NoStages | None:
        self._kernels.used.clear()
        self._stats.is_traced, run = message.is_traced, functools.partial(self._models.engines.call, message)
        result, trace = self._with_trace(run) if message.is_traced else (self._with_stats(run), None)
        if compiler := self._models.compiler:
            compiler.finish()
        self._step = replace(self._step, trace=trace)
        if message.is_helper:
            self._device.give_back()
        return result

    def _upscale(self, message: m.Upscale) -> Any:
        result = self._with_stats(lambda: self._models.upscalers[message.model].run(message, self._rank))
        self._device.give_back()
        return result

    def _with_trace(self, work: Callable[[], Any]) -> tuple[Any, torch.Tensor]:
        """As `_with_stats`, under torch's profiler. Also returns the bytes of a Chrome trace."""
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._device.is_gpu]) as profiler:
            result = self._with_stats(work)
        with tempfile.TemporaryDirectory(prefix="parallel-dit-") as folder:
            profiler.export_chrome_trace(str(path := Path(folder) / "trace.json"))
            return result, torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)

    def _with_stats(self, work: Callable[[], Any]) -> Any:
        started, resting = time.perf_counter(), self._device.reset_peak()
        result = work()
        self._device.finish()
        waited, peak = self._stats.wait_seconds(), self._device.peak()
        self._step = m.StepStats(
            compute_seconds=time.perf_counter() - started - waited,
            wait_seconds=waited,
            sent_bytes=self._stats.sent_bytes,
            peak_bytes=peak,
            activation_bytes=peak - resting,
            compiled_graphs=self._models.compiler.graphs if self._models.compiler else 0,
            kernels=sorted(self._kernels.used),
        )
        return result
