"""The pool: workers that start at first use, keep their models, and are replaced when they fail."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import ParallelDiTError, StallError, WorkerError
from ..plan import Plan
from ..protocol import messages as m
from ..protocol import precision
from ..protocol.values import dtype_name
from .constants import Constants
from .crew import Crew, Poll
from .diagnosis import BrokenLinkError
from .logs import log
from .model import ModelSpec

# NCCL takes a few seconds to connect eight GPUs. Broken peer-to-peer never does.
_SELF_TEST_SECONDS = 45.0
_NO_STEP_YET = dict.fromkeys(("compute_seconds", "wait_seconds", "sent_bytes", "peak_bytes", "activation_bytes"))


@dataclass
class _Generation:
    """A crew and what it holds. All of it goes when the crew does."""

    crew: Crew
    models: dict[ModelSpec, dict[str, Any]] = field(default_factory=dict)
    constants: Constants = field(default_factory=Constants)
    last_step: dict[int, dict[str, Any]] = field(default_factory=dict)


def _never_cancel() -> None:
    pass


class Pool:
    """Requests run one at a time. `status`, `unload`, `rest` and `release` never wait for one.

    `poll` is called about twenty times a second during a request. If it raises, the request is cancelled and
    the exception passes on.
    """

    def __init__(self, poll: Poll = _never_cancel) -> None:
        self.peer_to_peer = True
        self._poll = poll
        self._lock = threading.Lock()
        self._generation: _Generation | None = None
        self._plan: Plan | None = None
        self._activity: str | None = None
        self._last_error: str | None = None
        self._unwanted: list[ModelSpec] = []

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
    ) -> Any:
        """Run the model, starting workers and loading it as needed. The result is on the CPU.

        `constants` are inputs too: those likely to come again before `rest`, which are then not sent again.
        """
        with self._working(plan) as generation:
            self._load(generation, model, plan)
            self._activity = "running"
            try:
                held, keep, hold = generation.constants.replace(dict(constants or {}))
                call = m.Call(
                    model.key, entry, {**inputs, **held}, keep, hold, plan.cfg, plan.ring, plan.ulysses, plan.kernel
                )
                answers = generation.crew.ask(call, plan.patience, self._poll)
            except BaseException:
                generation.constants.forget()
                raise
            generation.last_step = {rank: answer.report for rank, answer in enumerate(answers)}
            return answers[0].value

    def load(self, model: ModelSpec, plan: Plan) -> None:
        with self._working(plan) as generation:
            self._load(generation, model, plan)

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
        if self._lock.acquire(blocking=False):
            try:
                if self._plan and (generation := self._living()):
                    generation.constants.forget()
                    generation.crew.ask(m.Rest(), self._plan.patience, _never_cancel)
            except WorkerError as error:
                # The workers are gone, and their memory with them. The run's own outcome should stand.
                self._on_loss(error)
            finally:
                self._lock.release()
            self._drop_unwanted()

    def holds(self, model: ModelSpec) -> bool:
        generation = self._living()
        return generation is not None and model in generation.models

    def release(self) -> None:
        """Stop the workers. The next request starts them again, and one under way fails."""
        if generation := self._generation:
            generation.crew.end()
            generation.constants = Constants()

    def release_if_unused(self) -> None:
        """Stop the workers unless they hold a model once the request under way, if any, has ended."""
        with self._lock:
            generation = self._living()
            if generation and all(model in self._unwanted for model in generation.models):
                self.release()
        self._drop_unwanted()

    def status(self) -> dict[str, Any]:
        generation, plan = self._living(), self._plan
        models = generation.models.copy() if generation else {}
        workers = []
        if generation:
            crew, weights = generation.crew, sum(report["weight_bytes"] for report in models.values())
            for rank, worker in enumerate(crew.workers):
                identity = {
                    "rank": rank,
                    "pid": worker.pid,
                    "device": crew.devices[rank],
                    "place": crew.vitals[rank].place,
                }
                workers.append(identity | {"weight_bytes": weights} | generation.last_step.get(rank, _NO_STEP_YET))
        return {
            "state": (self._activity or "idle") if generation else "stopped",
            "plan": asdict(plan) if plan and generation else None,
            "models": [
                {"name": Path(model.path).name, "dtype": dtype_name(model.compute_dtype), **report}
                for model, report in models.items()
            ],
            "workers": workers,
            "last_error": self._last_error,
        }

    def _living(self) -> _Generation | None:
        generation = self._generation
        return generation if generation and generation.crew.alive else None

    @contextmanager
    def _working(self, plan: Plan) -> Iterator[_Generation]:
        try:
            with self._lock:
                try:
                    if plan != self._plan:
                        log.info("Parallel DiT: %s", plan)
                    self._plan = plan
                    generation = self._living()
                    # Only the devices belong to the processes. Other settings travel with each request.
                    yield generation if generation and generation.crew.devices == plan.devices else self._start(plan)
                except ParallelDiTError as error:
                    self._last_error = str(error)
                    raise
                finally:
                    self._activity = None
        finally:
            self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        while self._unwanted and self._lock.acquire(blocking=False):
            try:
                while self._unwanted:
                    model, generation = self._unwanted.pop(), self._living()
                    if generation and generation.models.pop(model, None):
                        generation.crew.tell(m.Unload(model.key))
            finally:
                self._lock.release()

    def _start(self, plan: Plan) -> _Generation:
        self.release()
        self._activity, started = "starting", time.monotonic()
        crew = Crew(plan.devices, self.peer_to_peer, self._on_loss)
        self._generation = generation = _Generation(crew)
        try:
            port = crew.ask(m.Start(list(plan.devices), precision.read()), plan.patience, self._poll)[0].value
            crew.ask(m.Join(port), plan.patience, self._poll)
            linked = self._self_test(crew, plan)
        except BaseException:
            crew.end()
            raise
        if not linked:
            self.peer_to_peer = False
            try:
                return self._start(plan)
            except BaseException:
                self.peer_to_peer = True
                raise
        log.info("Parallel DiT: %d worker(s) started in %.1f s", len(plan.devices), time.monotonic() - started)
        return generation

    def _self_test(self, crew: Crew, plan: Plan) -> bool:
        """False if the links failed and are worth trying without peer-to-peer."""
        try:
            crew.ask(m.SelfTest(), min(plan.patience, _SELF_TEST_SECONDS), self._poll)
        except (StallError, BrokenLinkError) as error:
            if not self.peer_to_peer:
                raise WorkerError(
                    "The workers cannot exchange data, with peer-to-peer or without it. Start ComfyUI with "
                    f"NCCL_DEBUG=INFO to see why, or set devices to one GPU.\n\n{error}"
                ) from None
            log.warning(
                "Parallel DiT: the workers failed their link test. Starting them again without peer-to-peer, "
                "which many consumer boards get wrong. Set NCCL_P2P_DISABLE=1 to skip this wait next time."
            )
            return False
        return True

    def _load(self, generation: _Generation, model: ModelSpec, plan: Plan) -> None:
        if model in generation.models:
            return
        self._activity, started = "loading", time.monotonic()
        for replaced in [old for old in generation.models if old.path == model.path and old.stamp != model.stamp]:
            del generation.models[replaced]
            generation.crew.tell(m.Unload(replaced.key))
        dtypes = dtype_name(model.storage_dtype), dtype_name(model.compute_dtype)
        try:
            load = m.Load(model.key, model.path, model.stamp, *dtypes, plan.kernel)
            generation.models[model] = generation.crew.ask(load, plan.patience, self._poll)[0].report
        except BaseException:
            # Some ranks may have finished.
            generation.crew.tell(m.Unload(model.key))
            raise
        log.info(
            "Parallel DiT: loaded %s as %s in %.1f s", Path(model.path).name, dtypes[1], time.monotonic() - started
        )

    def _on_loss(self, error: WorkerError) -> None:
        self._last_error = str(error)
        log.error("Parallel DiT: %s", error)
