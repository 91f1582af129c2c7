"""One set of worker processes. Every wait on them ends: with answers, an error, or their death."""

import contextlib
import itertools
import os
import queue
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..errors import WorkerError
from ..protocol import messages as m
from ..protocol.codec import Message, pack_message
from . import diagnosis
from .environment import worker_environment
from .kernel_choices import KernelChoices
from .link_settings import LinkSettings
from .logs import WorkerLog, log
from .process import WorkerProcess
from .remote import RemoteRank, RemoteWorker

# Called often during a wait. It cancels the request by raising.
Poll = Callable[[], None]

POLL_SECONDS = 0.05
# A longer gap between two polls means that this process was stopped, and probably the workers too.
_LONGEST_GAP = 0.5
# How long the other ranks have to answer once one has failed.
_FAILURE_GRACE = 2.5
# How long workers have to stop after a cancel, unless their blocks are known to take longer.
_CANCEL_GRACE = 10.0
# The kinds of failure that leave a worker fit for the next request.
_HARMLESS = ("input", "unsupported", "engine", "other")


@dataclass(eq=False)
class Pending:
    """A request that has been sent to some ranks, and their answers so far, in order of arrival."""

    request: int
    kind: type
    ranks: Sequence[int]
    answers: dict[int, m.Answer] = field(default_factory=dict)
    paused: dict[int, int] = field(default_factory=dict)

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.ranks)

    def done(self) -> list[m.Done]:
        """By rank. Empty unless all have done it."""
        found = [answer for _, answer in sorted(self.answers.items()) if isinstance(answer, m.Done)]
        return found if len(found) == len(self.ranks) else []

    def has_left_them_in_step(self) -> bool:
        same_exchanges = len({answer.exchanges for answer in self.answers.values()} - {None}) <= 1
        harmless = (each.kind in _HARMLESS and each.exchanges is not None for each in self.failures().values())
        return self.is_answered and same_exchanges and all(harmless)

    def failures(self) -> dict[int, m.Failed]:
        return {rank: answer for rank, answer in self.answers.items() if isinstance(answer, m.Failed)}


class Executor:
    def __init__(
        self,
        devices: Sequence[str],
        link: LinkSettings,
        on_loss: Callable[[WorkerError], None],
        members: Sequence[RemoteRank] = (),
        client: str = "",
    ) -> None:
        """`on_loss` is called from another thread if a worker dies. With `members`, their agents start the workers."""
        self.devices = tuple(each.device for each in members) or tuple(devices)
        self.hosts = [each.host for each in members]
        where = [f"{each.device} on {each.host}" for each in members] or self.devices
        self._labels = [f"Worker rank {rank} ({device})" for rank, device in enumerate(where)]
        self.alive, self.link = True, link
        # Only gloo on Windows makes this file.
        self.rendezvous_file = os.path.join(tempfile.gettempdir(), f"parallel-dit-{uuid.uuid4().hex}")
        self.health = [diagnosis.WorkerHealth(time.monotonic()) for _ in devices]
        self.workers: list[WorkerProcess | RemoteWorker] = []
        self._on_loss, self._kernels = on_loss, KernelChoices()
        self._died: WorkerError | None = None
        self._requests = itertools.count(m.NO_REPLY + 1)
        self._inbox: queue.SimpleQueue[tuple[int, int, Message]] = queue.SimpleQueue()
        # By number, the requests that not all their ranks have done.
        self._open: dict[int, Pending] = {}
        self._progressed_at = time.monotonic()
        listeners = WorkerLog().write, self._on_message, self._on_exit
        try:
            for rank in range(len(devices)):
                if members:
                    self.workers.append(RemoteWorker(members[rank], client, link, *listeners))
                else:
                    environment = worker_environment(self.devices, rank, link.peer_to_peer, nccl_shm=link.nccl_shm)
                    self.workers.append(WorkerProcess(rank, environment, *listeners))
        except OSError as error:
            self.end()
            raise WorkerError(f"A worker process could not be started: {error}. Free memory or processes.") from error
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        """Kill the workers, which hold nothing worth saving. Safe from any thread, any number of times."""
        self.alive = False
        for worker in self.workers:
            worker.kill()
        for worker in self.workers:
            worker.wait()
        with contextlib.suppress(OSError):
            os.remove(self.rendezvous_file)

    def tell(self, message: Message, request: int = m.NO_REPLY, ranks: Sequence[int] | None = None) -> None:
        pieces = pack_message(request, message)
        for worker in self.workers if ranks is None else map(self.workers.__getitem__, ranks):
            worker.send(pieces)

    def call(self, message: m.Request[m.Result], timeout: float, poll: Poll) -> list[m.Result]:
        """Send a request, and return every rank's result."""
        return [answer.value for answer in self.ask(message, timeout, poll)]

    def ask(self, message: m.Request, timeout: float, poll: Poll) -> list[m.Done]:
        """Send a request and await every answer. After an error or a cancel, `alive` says if the workers were kept."""
        while self._open:
            self.wait([*self._open.values()], timeout, poll)
        self.wait([this := self.post(message)], timeout, poll)
        return this.done()

    def post(self, message: m.Request, ranks: Sequence[int] | None = None) -> Pending:
        """Send a request, by default to all, and do not wait. Each worker takes its requests in order."""
        this = Pending(next(self._requests), type(message), range(len(self.devices)) if ranks is None else ranks)
        self.tell(message, this.request, ranks)
        self._open[this.request], self._progressed_at = this, time.monotonic()
        return this

    def wait(self, awaited: Sequence[Pending], timeout: float, poll: Poll) -> None:
        """Until one of these is over. A failure of any open request stops them all, and so does a cancel."""
        frees_memory = issubclass(awaited[0].kind, m.Evict | m.EndRun)
        self._progressed_at = time.monotonic()
        while self.alive and not self._failures() and all(each.request in self._open for each in awaited):
            before = time.monotonic()
            try:
                poll()
                self._collect()
            except KeyboardInterrupt:
                # The pool ends the workers, which is quicker.
                raise
            except BaseException:
                # ComfyUI's cancel is not an `Exception`.
                self.cancel()
                raise
            now = time.monotonic()
            if (stopped := now - before - _LONGEST_GAP) > 0:
                self._progressed_at = min(now, self._progressed_at + stopped)
            if frees_memory and any(now - each.heard_at > _CANCEL_GRACE for each in self.health):
                # Nobody can cancel the freeing of memory, and ending a frozen worker frees it too.
                timeout = min(timeout, _CANCEL_GRACE)
            if self._inbox.empty() and now - self._progressed_at > timeout:
                error = diagnosis.stall(self.health, self._labels, timeout, time.monotonic())
                self._open = {}
                self.end()
                raise error
        if not self._failures() and any(each.request not in self._open for each in awaited):
            return
        stopping = [*self._open.values()]
        self._wind_down(_FAILURE_GRACE)
        # A rank's later requests may fail only because an earlier one has.
        failures = {rank: failure for each in reversed(stopping) for rank, failure in each.failures().items()}
        if failures or self._died:
            raise diagnosis.first_cause(failures, self._died, self._labels)
        raise WorkerError("The workers were released during this run. Queue the prompt again.")

    def _failures(self) -> bool:
        return any(each.failures() for each in self._open.values())

    def cancel(self) -> None:
        """Stop the open requests."""
        if any(issubclass(each.kind, m.Start | m.Join | m.SelfTest | m.Diagnose) for each in self._open.values()):
            self._open = {}
            self.end()
        elif self._open:
            self._wind_down(max(_CANCEL_GRACE, 3 * max(each.last.longest_stretch for each in self.health)))
            if not self.alive:
                log.warning("Parallel DiT: the workers did not stop when cancelled, so they were killed.")

    def _wind_down(self, grace: float) -> None:
        """Stop each request's ranks at one checkpoint. Keep the workers only if that leaves them certainly in step."""
        in_step, stopping = False, [*self._open.values()]
        # An update has no checkpoints, and a worker can pause only one request.
        pausing = [each for each in stopping if each.kind is not m.UpdateEngine]
        try:
            for each in pausing:
                self.tell(m.Pause(), each.request, each.ranks)
            deadline = time.monotonic() + grace
            while self.alive and time.monotonic() < deadline and not all(each.is_answered for each in stopping):
                self._collect()
                for each in [each for each in pausing if len(each.paused) == len(each.ranks)]:
                    passed = [each.paused.get(rank, 0) for rank in range(len(self.workers))]
                    self.tell(m.StopAfter(passed), each.request, each.ranks)
                    pausing.remove(each)
            while not self._inbox.empty():
                self._collect()
            in_step = all(each.has_left_them_in_step() for each in stopping)
        finally:
            self._open = {}
            if not in_step:
                self.end()

    def _collect(self) -> None:
        try:
            rank, request, message = self._inbox.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        if this := self._open.get(request):
            if isinstance(message, m.Paused):
                this.paused[rank] = message.passed
            elif isinstance(message, m.Answer):
                this.answers[rank] = message
                if this.done():
                    del self._open[request]

    def _on_message(self, rank: int, request: int, message: Message) -> None:
        health = self.health[rank]
        health.heard_at = time.monotonic()
        if isinstance(message, m.WhichKernel):
            name = self._kernels.agree(message.question, message.proposal, message.rejected)
            self.workers[rank].send(pack_message(m.NO_REPLY, m.UseKernel(name)))
            return
        if isinstance(message, m.Heartbeat):
            if message.progress != health.last.progress:
                self._progressed_at = health.heard_at
            # A heartbeat may have been written before the answer, and sent after it.
            health.last = replace(message, activity="idle") if request == health.answered else message
            return
        if isinstance(message, m.Answer):
            health.answered, health.last = request, replace(health.last, activity="idle")
        self._inbox.put((rank, request, message))

    def _on_exit(self, rank: int, how: str, output: str) -> None:
        if self.alive:
            self._died = diagnosis.death(self._labels[rank], self.health[rank], how, output)
            self._on_loss(self._died)
        self.end()
