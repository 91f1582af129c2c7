"""The pool: workers that start at first use, keep their models, and are replaced when they fail."""

import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, ParallelDiTError, UnsupportedError, WorkerError
from ..planning.advice import Devices
from ..planning.plan import Plan
from ..protocol import messages as m
from ..protocol import precision
from ..utils.ram import require_ram
from ..weights.model_spec import ModelSpec
from .diagnosis import BrokenLinkError, EngineError
from .engine_session import EngineSession
from .executor import POLL_SECONDS, Executor, Poll
from .host_memory import HostMemory
from .link_settings import LinkSettings
from .logs import log
from .model_manager import ModelManager
from .profile import RunProfile
from .remote import look_up
from .scheduler import Scheduler
from .startup import Launcher
from .status import Phase, describe_model, describe_phase, describe_plan, describe_split, describe_workers, phase_of

# The least RAM that a worker takes for itself, once it has imported torch and a model's code.
_WORKER_BYTES = 4 * 10**8


@dataclass
class _Workers:
    """An executor and the state that belongs to its workers. All of it is replaced when the executor is."""

    # `Plan.place` of the plan that started the executor: its devices and their machines.
    place: tuple[object, ...]
    executor: Executor
    models: ModelManager
    scheduler: Scheduler
    # By rank. Empty until the workers have joined.
    hardware: Sequence[m.Hardware] = ()
    # torch's precision switches, as last sent to the workers.
    precision: m.Precision = field(default_factory=precision.read)


def _for_helper(plan: Plan) -> Plan:
    return replace(plan.undivided(), offload="model" if plan.offload == "model" else "none")


class Pool:
    """Requests run one at a time. `status`, `unload`, `vacate`, `rest` and `release` never wait for one.

    `poll` is called about twenty times a second during a request. If it raises, the request is cancelled and
    the exception passes on. The `host` is asked before a run, to free this process's own device memory.
    `on_phase` is told how starting, loading and compiling go on, and given None when they are over.
    """

    def __init__(
        self,
        poll: Poll = lambda: None,
        host: HostMemory | None = None,
        trace_folder: Callable[[], Path] = Path.cwd,
        on_phase: Callable[[Phase | None], None] = lambda phase: None,
    ) -> None:
        self._launcher = Launcher(self._poll)
        self._check, self._trace_folder, self._on_phase = poll, trace_folder, on_phase
        self._host = host or HostMemory()
        self._phase: Phase | None = None
        self._lock = threading.Lock()
        self._current: _Workers | None = None
        self._plan: Plan | None = None
        self._activity: str | None = None
        self._last_error: str | None = None
        # The latest that made a step.
        self.last_run: RunProfile | None = None
        self._has_failed = False
        # From `release` until the next start. A request that fails meanwhile is no fault of the workers.
        self._is_released = False
        # Lets an agent recognise this client when it comes back after a lost link.
        self._name = uuid.uuid4().hex
        self._unwanted: list[ModelSpec] = []
        self._starter: threading.Thread | None = None

    @property
    def peer_to_peer(self) -> bool:
        """False if the latest workers ran without peer-to-peer transfers."""
        return self._current is None or self._current.executor.link.peer_to_peer

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def upscale(
        self, model: ModelSpec, weights: Mapping[str, Tensor], plan: Plan, tiles: Sequence[Tensor], room: int = 0
    ) -> list[Tensor]:
        """Share the tiles out, for the upscale model that spandrel builds from `weights`.

        `room` is the bytes to make free on each device. Of the plan, only the devices and a `model` offload count.
        """
        with self._working(plan := _for_helper(plan), "running", is_main=False) as current:
            return current.scheduler.upscale(current.models.open_upscaler(model, weights, plan), plan, tiles, room)

    @contextmanager
    def engine(
        self, model: ModelSpec, name: str, opening: m.OpenEngine, plan: Plan, is_helper: bool = False
    ) -> Iterator[EngineSession]:
        """Hold the workers for a model that an engine runs. A helper, a VAE, uses the plan as `upscale` does."""
        with self._working(plan := _for_helper(plan) if is_helper else plan, "running", not is_helper) as current:
            loaded = current.models.open_engine(model, name, opening, plan)
            loaded.is_helper = is_helper
            yield EngineSession(current.models, current.scheduler, loaded, plan)

    def devices(self, plan: Plan, dtype: torch.dtype) -> Devices:
        """These workers, as the planner sees them."""
        with self._working(plan) as current:
            return current.models.devices(plan, dtype)

    def start_ahead(self, plan: Plan, preparation: m.Request) -> None:
        """Start the workers on another thread, unless some are running, and give them that request.

        A failure is left for the next request to meet again.
        """

        def start() -> None:
            with suppress(ParallelDiTError), self._working(plan) as current:
                current.executor.call(preparation, plan.patience, lambda: None)

        if not self._living() and not self._lock.locked() and not (self._starter and self._starter.is_alive()):
            self._starter = threading.Thread(target=start, name="parallel-dit-start", daemon=True)
            self._starter.start()

    def wait_for_start(self) -> None:
        """Until what `start_ahead` has begun is over."""
        while (starter := self._starter) and starter.is_alive() and starter is not threading.current_thread():
            self._check()
            starter.join(POLL_SECONDS)

    def running_plan(self) -> Plan | None:
        return self._plan if self._living() else None

    def examine(self, plan: Plan) -> list[dict[str, Any]]:
        """Each worker's device, usable kernels and bandwidth to the others."""
        with self._working(plan) as current:
            return list(map(asdict, current.executor.call(m.Diagnose(), plan.patience, self._poll)))

    def unload(self, model: ModelSpec) -> None:
        """Free the model's weights, now or after the request under way. Safe in a finalizer."""
        self._unwanted.append(model)
        self._drop_unwanted()

    def rest(self) -> None:
        """End a run. On return, its constants, its scratch memory and any unloaded models have been freed."""
        with self._if_idle() as idle:
            for current, plan in idle:
                profile, current.scheduler.profile = current.scheduler.profile, RunProfile()
                profile.close(self._trace_folder)
                self.last_run = profile if profile.devices and profile.describe() else self.last_run
                current.scheduler.forget()
                for spec in current.models.loaded:
                    current.models.end_run(spec, plan.patience)
                current.executor.ask(m.EndRun(), plan.patience, lambda: None)

    def vacate(self, wanted: float, ranks: Collection[int] | None = None) -> int:
        """Free `wanted` bytes on each device, or on those of some `ranks`. Returns the most that any has freed.

        The least recently used models give up weights first. Their next run reads only those again.
        """
        freed = [0]
        with self._if_idle() as idle:
            for current, plan in idle:
                each = [wanted if ranks is None or rank in ranks else 0 for rank in range(len(plan.devices))]
                freed = current.models.vacate(each, plan.patience)
        return max(freed)

    def ranks_on(self, device: str) -> list[int]:
        """The ranks that use this device of this machine. In a pool, their like on the other machines come too."""
        if not (plan := self._plan) or device not in plan.local_devices:
            return []
        return [rank for rank, each in enumerate(plan.devices) if each == device]

    def holds(self, model: ModelSpec) -> bool:
        current = self._living()
        return current is not None and model in current.models.loaded

    def weight_bytes(self, device: str | None = None) -> int:
        """The bytes that the weights take on one worker's device, or 0 if `device` has no worker."""
        current = self._living()
        held = enumerate(current.models.held if current else ())
        return max((each for rank, each in held if device is None or rank in self.ranks_on(device)), default=0)

    def release(self) -> None:
        """Stop the workers. The next request starts them again, and one under way fails."""
        self._is_released = True
        self._stop()

    def _stop(self) -> None:
        self._has_failed = False
        if current := self._current:
            current.executor.end()
            current.scheduler.forget()

    def release_when_idle(self) -> None:
        """Stop the workers once the request under way, if any, has ended."""
        with self._lock:
            self.release()

    def release_if_unused(self) -> None:
        """Stop the workers unless they hold a model once the request under way, if any, has ended."""
        with self._lock:
            current = self._living()
            if current and all(model in self._unwanted for model in current.models.loaded):
                self.release()
        self._drop_unwanted()

    def status(self, speedup_of: Callable[[RunProfile], float | None] = lambda run: None) -> dict[str, Any]:
        """Only the pool's host can know a run's gain over one device."""
        current, plan, last = self._living(), self._plan, self.last_run
        status: dict[str, Any] = {"state": "stopped", "failed": self._has_failed and not current}
        status |= {"phase": describe_phase(self._phase), "last_error": self._last_error}
        status["last_run"] = last and last.summary(speedup_of(last))
        if not current:
            return status | dict.fromkeys(("run", "plan", "transport", "split")) | {"models": [], "workers": []}
        executor, models, scheduler = current.executor, current.models, current.scheduler
        return status | {
            "state": "loading" if models.loading else self._activity or "idle",
            "run": scheduler.profile.describe(),
            "plan": plan and describe_plan(plan),
            "transport": executor.link.transport if len(executor.workers) > 1 else None,
            "split": scheduler.selector.last and describe_split(*scheduler.selector.last),
            "models": list(map(describe_model, models.loaded.values())),
            "workers": describe_workers(executor, current.hardware, scheduler.last_step, models.held),
        }

    def _poll(self) -> None:
        # A cancel is for the caller's own thread to take.
        if threading.current_thread() is not self._starter:
            self._check()
        if now := self._living():
            heartbeats = [each.last for each in now.executor.health]
            self._announce(phase_of(self._activity == "starting", now.models.loading, heartbeats))

    def _announce(self, phase: Phase | None) -> None:
        if phase != self._phase:
            self._phase = phase
            self._on_phase(phase)

    def _living(self) -> _Workers | None:
        current = self._current
        return current if current and current.executor.alive else None

    @contextmanager
    def _working(self, plan: Plan, activity: str | None = None, is_main: bool = True) -> Iterator[_Workers]:
        self.wait_for_start()
        try:
            with self._lock:
                try:
                    if plan != self._plan and (is_main or not self._plan or plan.place != self._plan.place):
                        log.info("Parallel DiT: %s", plan)
                        self._plan = plan
                    current = self._living()
                    # Only the devices belong to the processes. Other settings travel with each request.
                    if not current or current.place != plan.place:
                        current = self._start(plan)
                    if (switches := precision.read()) != current.precision:
                        current.executor.tell(m.SetPrecision(switches))
                        current.precision = switches
                    self._activity = activity
                    yield current
                    if activity and current.executor.alive:
                        self._last_error = None
                except (UnsupportedError, EngineError):
                    # The caller runs the model in another way.
                    raise
                except ParallelDiTError as error:
                    if self._is_released:
                        # A cancel that came with the release is the better account of why the run ended.
                        self._poll()
                        raise
                    self._last_error, self._has_failed = str(error), not self._living()
                    if isinstance(error, BrokenLinkError) and self._current:
                        self._launcher.after_lost_link(plan, self._current.executor.link)
                    raise
                except KeyboardInterrupt:
                    # It can come between any two lines, so nothing is known of what the workers have been sent.
                    self._stop()
                    raise
                finally:
                    self._activity = None
                    self._announce(None)
        finally:
            self._drop_unwanted()

    @contextmanager
    def _if_idle(self) -> Iterator[list[tuple[_Workers, Plan]]]:
        """For freeing memory without waiting: yields the workers and their plan, or [] if they are absent or busy."""
        if not self._lock.acquire(blocking=False):
            yield []
            return
        try:
            current = self._living()
            yield [(current, self._plan)] if current and self._plan else []
        except WorkerError as error:
            # The workers are gone, and their memory with them. The caller's own outcome should stand.
            if not self._is_released:
                self._on_loss(error)
        except KeyboardInterrupt:
            self._stop()
            raise
        finally:
            self._lock.release()
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        while self._unwanted and self._lock.acquire(blocking=False):
            try:
                while self._unwanted:
                    model, current = self._unwanted.pop(), self._living()
                    if current and model in current.models.loaded:
                        current.models.unload(model)
            finally:
                self._lock.release()

    def _start(self, plan: Plan) -> _Workers:
        self._stop()
        self._is_released = False
        self._activity, started = "starting", time.monotonic()
        machines, members = look_up(plan.machines.pool) if plan.machines else (None, [])
        if machines and machines != plan.machines:
            raise InputError(
                f"The pool {machines.pool} has other devices than when the model was loaded. "
                "Load the model again: in ComfyUI, use Free model and node cache."
            )

        if not machines:
            remedy = "Close other programs, or list fewer devices."
            require_ram(len(plan.devices) * _WORKER_BYTES, f"Starting {len(plan.devices)} worker(s)", remedy)

        def launch(link: LinkSettings) -> Executor:
            executor = Executor(plan.devices, link, self._on_loss, members, self._name)
            models = ModelManager(executor, self._poll, self._host)
            self._current = _Workers(plan.place, executor, models, Scheduler(executor, models, self._poll))
            return executor

        hardware, current = self._launcher.start(plan, launch), self._current
        assert current is not None
        current.hardware, self._activity = hardware, None
        joined = f", joined by {current.executor.link.transport}" * (len(plan.devices) > 1)
        seconds = time.monotonic() - started
        log.info("Parallel DiT: %d worker(s) started in %.1f s%s", len(plan.devices), seconds, joined)
        return current

    def _on_loss(self, error: WorkerError) -> None:
        self._last_error, self._has_failed = str(error), True
        log.error("Parallel DiT: %s", error)
