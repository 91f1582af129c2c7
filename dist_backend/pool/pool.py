"""The pool: workers that start at first use, keep their models, and are replaced when they fail."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..cost import Work
from ..errors import InputError, ParallelDiTError, WorkerError
from ..plan import Plan
from ..protocol import messages as m
from ..protocol import precision
from ..weights.patches import Patches
from .account import Account
from .attach import look_up
from .calls import Calls
from .crew import Crew, Poll
from .diagnosis import BrokenLinkError
from .jobs import Course, Job
from .link_settings import LinkSettings
from .logs import log
from .model import ModelSpec
from .models import MakeRoom, Models
from .phase import Phase, phase_of
from .splitting import Advice
from .startup import Startup

_NO_STEP_YET = dict.fromkeys(
    ("compute_seconds", "wait_seconds", "sent_bytes", "peak_bytes", "activation_bytes", "compiled_graphs", "kernels")
)


@dataclass
class _Generation:
    """A crew and what it holds. All of it goes when the crew does."""

    # The devices of the plan that started it, and their machines.
    place: tuple[object, ...]
    crew: Crew
    models: Models
    calls: Calls
    # By rank, once it has joined: the name and the memory of its device.
    hardware: dict[int, dict[str, Any]] = field(default_factory=dict)
    # torch's switches, as the workers were last told them.
    precision: dict[str, Any] = field(default_factory=precision.read)


def _never_cancel() -> None:
    pass


def _make_no_room(devices: Sequence[str], wanted: int) -> None:
    pass


class Pool:
    """Requests run one at a time. `status`, `unload`, `vacate`, `rest` and `release` never wait for one.

    `poll` is called about twenty times a second during a request. If it raises, the request is cancelled and
    the exception passes on. `make_room` is called before a run, for this process to free its own device memory.
    `on_phase` is told how starting, loading and compiling go on, and given None when they are over.
    """

    def __init__(
        self,
        poll: Poll = _never_cancel,
        make_room: MakeRoom = _make_no_room,
        trace_folder: Callable[[], Path] = Path.cwd,
        on_phase: Callable[[Phase | None], None] = lambda phase: None,
    ) -> None:
        self._startup = Startup(self._poll)
        self._check, self._make_room, self._trace_folder, self._on_phase = poll, make_room, trace_folder, on_phase
        self._phase: Phase | None = None
        self._lock = threading.Lock()
        self._generation: _Generation | None = None
        self._plan: Plan | None = None
        self._activity: str | None = None
        self._last_error: str | None = None
        self._has_failed = False
        # By this a keeper knows a client that comes back after a lost link.
        self._name = uuid.uuid4().hex
        self._unwanted: list[ModelSpec] = []

    @property
    def peer_to_peer(self) -> bool:
        """False if the last workers ran without it."""
        return self._generation is None or self._generation.crew.link.peer_to_peer

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def call(
        self,
        model: ModelSpec,
        plan: Plan,
        inputs: Mapping[str, Any],
        constants: Mapping[str, Any] | None = None,
        entry: str = "forward",
        patches: Patches | None = None,
    ) -> Any:
        """Run the model, starting workers and loading it as needed. The result is on the CPU.

        `constants` are inputs too: those likely to come again before `rest`, which are then not sent again.
        `patches` are all the model's LoRAs. Pass the same object for as long as they are the same.
        """
        if entry == "forward":
            return self.call_each(model, plan, [Job(inputs, constants or {})], patches)[0]
        with self._working(plan) as generation:
            self._activity = "running"
            return generation.calls.entry_point(model, plan, patches or {}, entry, {**inputs, **(constants or {})})

    def call_each(
        self, model: ModelSpec, plan: Plan, jobs: Sequence[Job | Course], patches: Patches | None = None
    ) -> list[Any]:
        """The results of separate jobs, which data parallel runs side by side."""
        results: list[Any] = []
        with self._working(plan) as generation:
            self._activity = "running"
            while len(results) < len(jobs):
                results += generation.calls.run(model, plan, patches or {}, jobs[len(results) :])
        return results

    def measure(self, model: ModelSpec, plan: Plan, job: Job, patches: Patches | None = None) -> tuple[Any, Tensor]:
        """The exact result of a job whose shortcuts have a window and no methods, and the sums for a calibration."""
        with self._working(plan) as generation:
            self._activity = "calibrating"
            (result,) = generation.calls.run(model, plan, patches or {}, [job])
            assert generation.calls.measured is not None
            return result, generation.calls.measured

    def transcode(
        self, vae: ModelSpec, plan: Plan, entry: str, tensors: Sequence[Tensor], whole: bool = False, room: int = 0
    ) -> list[Tensor]:
        """A VAE's `encode` or `decode`. The workers split one tensor into bands, or with `whole` share several out.

        `room` is the bytes to make free on each device. Of the plan, only the devices and a `model` offload count.
        """
        offload = "model" if plan.offload == "model" else "none"
        plan = replace(plan.undivided(), offload=offload)
        with self._working(plan, is_main=False) as generation:
            self._activity = "running"
            return generation.calls.transcode(vae, plan, entry, tensors, whole, room)

    def load(self, model: ModelSpec, plan: Plan, patches: Patches | None = None) -> None:
        with self._working(plan) as generation:
            generation.models.ready(generation.models.open(model, plan), plan, patches or {})

    def advise(self, model: ModelSpec, plan: Plan, work: Work) -> Advice:
        """What the planner would make of this work. No weight is loaded."""
        with self._working(plan) as generation:
            return generation.calls.splitter.advise(model, plan, work)

    def running_plan(self) -> Plan | None:
        return self._plan if self._living() else None

    def examine(self, plan: Plan) -> list[dict[str, Any]]:
        """Each worker's device, usable kernels and bandwidth to the others."""
        with self._working(plan) as generation:
            return [answer.value for answer in generation.crew.ask(m.Examine(), plan.patience, self._poll)]

    def unload(self, model: ModelSpec) -> None:
        """Free the model's weights, now or after the request under way. Safe in a finalizer."""
        self._unwanted.append(model)
        self._drop_unwanted()

    def rest(self) -> None:
        """End a run. On return, its constants, its scratch memory and any unloaded models have been freed."""
        with self._if_idle() as idle:
            for generation, plan in idle:
                account, generation.calls.account = generation.calls.account, Account()
                account.close(self._trace_folder)
                generation.calls.forget()
                generation.models.rest(plan.patience)
                generation.crew.ask(m.Rest(), plan.patience, _never_cancel)

    def vacate(self, wanted: float) -> int:
        """Free `wanted` bytes on each device, by taking off the least recently used models. Returns the bytes freed."""
        before = self.weight_bytes()
        with self._if_idle() as idle:
            for generation, plan in idle:
                generation.models.vacate(wanted, plan.patience)
        return before - self.weight_bytes()

    def holds(self, model: ModelSpec) -> bool:
        generation = self._living()
        return generation is not None and model in generation.models.specs

    def weight_bytes(self, device: str | None = None) -> int:
        """On one worker's device, or 0 if `device` has no worker."""
        generation = self._living()
        is_there = generation and self._plan and device in (None, *self._plan.local_devices)
        return generation.models.weight_bytes if generation and is_there else 0

    def release(self) -> None:
        """Stop the workers. The next request starts them again, and one under way fails."""
        self._has_failed = False
        if generation := self._generation:
            generation.crew.end()
            generation.calls.forget()

    def release_if_unused(self) -> None:
        """Stop the workers unless they hold a model once the request under way, if any, has ended."""
        with self._lock:
            generation = self._living()
            if generation and all(model in self._unwanted for model in generation.models.specs):
                self.release()
        self._drop_unwanted()

    def status(self) -> dict[str, Any]:
        generation, plan = self._living(), self._plan
        workers = []
        if generation:
            crew, weights = generation.crew, generation.models.weight_bytes
            for rank, worker in enumerate(crew.workers):
                identity = {
                    "rank": rank,
                    "pid": worker.pid,
                    "device": crew.devices[rank],
                    "host": crew.hosts[rank] if crew.hosts else None,
                    "name": generation.hardware.get(rank, {}).get("name"),
                    "total_bytes": generation.hardware.get(rank, {}).get("total_bytes"),
                    "place": crew.vitals[rank].place,
                }
                workers.append(
                    identity | {"weight_bytes": weights} | _NO_STEP_YET | generation.calls.last_step.get(rank, {})
                )
        activity = "loading" if generation and generation.models.loading else self._activity
        return {
            "state": (activity or "idle") if generation else "stopped",
            "failed": self._has_failed and not generation,
            "phase": asdict(phase) if (phase := self._phase) else None,
            "run": generation.calls.account.describe() if generation else None,
            "plan": asdict(plan) | {"text": str(plan)} if plan and generation else None,
            "transport": generation.crew.link.transport if generation and len(workers) > 1 else None,
            "split": generation.calls.splitter.status if generation else None,
            "models": generation.models.describe() if generation else [],
            "workers": workers,
            "last_error": self._last_error,
        }

    def _poll(self) -> None:
        self._check()
        if now := self._living():
            self._announce(phase_of(self._activity == "starting", now.models.loading, now.crew.vitals))

    def _announce(self, phase: Phase | None) -> None:
        if phase != self._phase:
            self._phase = phase
            self._on_phase(phase)

    def _living(self) -> _Generation | None:
        generation = self._generation
        return generation if generation and generation.crew.alive else None

    @contextmanager
    def _working(self, plan: Plan, is_main: bool = True) -> Iterator[_Generation]:
        try:
            with self._lock:
                try:
                    if plan != self._plan and (is_main or not self._plan or plan.place != self._plan.place):
                        log.info("Parallel DiT: %s", plan)
                        self._plan = plan
                    generation = self._living()
                    # Only the devices belong to the processes. Other settings travel with each request.
                    if not generation or generation.place != plan.place:
                        generation = self._start(plan)
                    if (switches := precision.read()) != generation.precision:
                        generation.crew.tell(m.SetPrecision(switches))
                        generation.precision = switches
                    yield generation
                except ParallelDiTError as error:
                    self._last_error, self._has_failed = str(error), not self._living()
                    if isinstance(error, BrokenLinkError) and self._generation:
                        self._startup.after_lost_link(plan, self._generation.crew.link)
                    raise
                finally:
                    self._activity = None
                    self._announce(None)
        finally:
            self._drop_unwanted()

    @contextmanager
    def _if_idle(self) -> Iterator[list[tuple[_Generation, Plan]]]:
        """The workers and their plan, or an empty list if there are none or they are busy. For freeing memory."""
        if not self._lock.acquire(blocking=False):
            yield []
            return
        try:
            generation = self._living()
            yield [(generation, self._plan)] if generation and self._plan else []
        except WorkerError as error:
            # The workers are gone, and their memory with them. The caller's own outcome should stand.
            self._on_loss(error)
        finally:
            self._lock.release()
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        while self._unwanted and self._lock.acquire(blocking=False):
            try:
                while self._unwanted:
                    model, generation = self._unwanted.pop(), self._living()
                    if generation and model in generation.models.specs:
                        generation.models.unload(model)
            finally:
                self._lock.release()

    def _start(self, plan: Plan) -> _Generation:
        self.release()
        self._activity, started = "starting", time.monotonic()
        machines, members = look_up(plan.machines.pool) if plan.machines else (None, [])
        if machines and machines != plan.machines:
            raise InputError(
                f"The pool {machines.pool} has other devices than when the degrees were fitted to it. "
                "Load the model again: in ComfyUI, use Free model and node cache."
            )

        def launch(link: LinkSettings) -> Crew:
            crew = Crew(plan.devices, link, self._on_loss, members, self._name)
            models = Models(crew, self._poll, self._make_room)
            self._generation = _Generation(plan.place, crew, models, Calls(crew, models, self._poll))
            return crew

        hardware, generation = self._startup.start(plan, launch), self._generation
        assert generation is not None
        generation.hardware, self._activity = dict(enumerate(hardware)), None
        joined = f", joined by {generation.crew.link.transport}" * (len(plan.devices) > 1)
        log.info(
            "Parallel DiT: %d worker(s) started in %.1f s%s", len(plan.devices), time.monotonic() - started, joined
        )
        return generation

    def _on_loss(self, error: WorkerError) -> None:
        self._last_error, self._has_failed = str(error), True
        log.error("Parallel DiT: %s", error)
