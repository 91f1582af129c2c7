"""The engine as ComfyUI's process sees it: it keeps the workers' copy of a model up to date, and calls it."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import comfy.model_management as management
import torch
from torch import Tensor

from ...dist_backend.errors import ParallelDiTError, UnsupportedError, WorkerError
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import ModelSpec, Pool
from ...dist_backend.pool.diagnosis import EngineError
from ...dist_backend.pool.engine_caller import DIVERGES, EngineCaller, Job, StartAgainError
from ...dist_backend.pool.engine_session import EngineSession, NoStagesError
from ...dist_backend.pool.scheduler import TeamCall
from ...dist_backend.protocol import messages as m
from . import effects
from .calls import Call, Outcome, Overrides, Weights, weights_in
from .fingerprints import tensors_in
from .host import own_settings
from .mirror import remote
from .mirror.classify import REMOTE, STORAGES
from .mirror.heap import Heap
from .mirror.kinds import MirrorError
from .mirror.libraries import LibraryGlobals
from .mirror.update import Update, Writer, read_update

# The functions and classes in a call that are not stock's, and the names that packs have set in ComfyUI's own code.
PackCode = frozenset[Hashable]


class SharedStateError(Exception):
    """Calls of separate samplings change something that the others would read. Nothing has been changed yet."""


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class EngineClient(EngineCaller):
    """Raises `UnsupportedError` for what is better left to stock ComfyUI, with nothing changed."""

    def __init__(self, pool: Pool, spec: ModelSpec, name: str, plan: Plan, may_decline: bool) -> None:
        super().__init__(pool, spec, name, plan, may_decline)
        self._opening = m.OpenEngine(self.spec.key, "comfyui mirror", None, own_settings())
        # Which loading of the model the heap belongs to, and whether the workers have had the whole of every update.
        self._identity: object = None
        self._is_whole = True
        # Those of the last calls, which the next run is likely to have too.
        self._weights: Weights
        self._patches: tuple[Any, ...] = ()
        self._start_heap()
        self._begin_run()

    def _start_heap(self) -> None:
        self._heap, fetch = Heap(management.get_torch_device(), is_worker=False), weakref.WeakMethod(self._fetch)
        self._heap.fetch, self._libraries = lambda tensor: (fetch() or _lost)(tensor), LibraryGlobals(self._heap)
        self._next_number, self._was_answered, self._may_have_written = -1, True, False
        # The ranks of the latest call. By number, the objects that a call with idle workers made, and its ranks.
        self._ranks: Sequence[int] = ()
        self._unseen: dict[int, Sequence[int]] = {}
        # The ranks whose heaps are up to date, unless all are, and those that have parts of a sharded tensor.
        self._current: Sequence[int] | None = None
        self._holders: Sequence[int] = ()
        self._has_code = False

    def _begin_run(self) -> None:
        self._is_first, self._weights_of = True, list[Any]()
        self._heap.set_weights(())
        self._end_run()

    def _may_idle(self, trace: m.EngineTrace) -> bool:
        is_left_to_stock = self._may_decline and trace.gathers_in_a_block
        return not (self._has_just_kept_state or self._holders or is_left_to_stock)

    def _may_be_staged(self) -> bool:
        return not (self._has_code or self._holders or self._weights.others)

    def _require_ranks(self, ranks: Sequence[int]) -> None:
        if not {*self._holders} <= {*ranks} <= {*(self._current or ranks)}:
            raise StartAgainError
        self._ranks = ranks

    def _can_start_again(self) -> bool:
        return not self._heap.of_kind(REMOTE)

    def _start_again(self) -> None:
        self._fetch_all()
        self._heap.watch_all()
        self.unload()

    def call_each(
        self, weights: Weights, jobs: Sequence[Job], admit: Callable[[PackCode], None], is_alone: bool
    ) -> list[Any]:
        """The calls' results. `admit` is shown the code first, and may raise.

        Unless one sampling `is_alone`, they run side by side as far as the plan allows, and may change nothing.
        """
        return self._with_retries(lambda: self._call_each(weights, jobs, admit, is_alone))

    def _call_each(
        self, weights: Weights, jobs: Sequence[Job], admit: Callable[[PackCode], None], is_alone: bool
    ) -> list[Any]:
        outcomes: list[Outcome] = []
        with self._session() as session:
            while len(outcomes) < len(jobs):
                outcomes += self._call(
                    session, weights, jobs[len(outcomes) :][: self.plan.most_at_once], admit, is_alone
                )
                if self._may_have_written:
                    raise SharedStateError
        for outcome in outcomes:
            effects.show(outcome.lines)
        return [each.result for each in outcomes]

    def start(self, weights: Weights, job: Job, team: int, admit: Callable[[PackCode], None]) -> TeamCall | None:
        """As one of `call_each`, by one team and without waiting. None if it has to go through that."""
        if weights is not self._weights or self._current:
            return None
        started = self._start(job, team, lambda session: admit(self._send(session, weights, (job.call,), waits=False)))
        self._was_answered &= not started
        return started

    def wait(self, calls: Sequence[TeamCall]) -> tuple[TeamCall, Any] | None:
        """One of them with its result. None if all have to be made again, through `call_each`."""
        self._may_have_written = True
        if not (made := self._wait(calls)):
            # An update may be what has failed.
            self._is_whole = False
            return None
        if any(each.keeps_state for each in made.answers):
            raise SharedStateError
        self._may_have_written = False
        outcome = self._read_alone(next(each for each in made.answers if each.content is not None))
        effects.show(outcome.lines)
        return made, outcome.result

    def cancel(self) -> None:
        super().cancel()
        self._may_have_written = True

    def try_each(self, weights: Weights, jobs: Sequence[Job], kernel: str) -> list[Any]:
        """Each call's result, under the split that the run will have and with that kernel. None changes anything."""
        return self._with_retries(lambda: self._try_each(weights, jobs, kernel))

    def _try_each(self, weights: Weights, jobs: Sequence[Job], kernel: str) -> list[Any]:
        with self._session() as session:

            def attempt(job: Job) -> Any:
                return self._call(session, weights, [job], lambda code: None, False, kernel)[0]

            split, first = self._choice(session, jobs[:1]).split, attempt(jobs[0])
            results = [first] if self._choice(session, jobs[:1]).split == split else []
            results += map(attempt, jobs[len(results) :])
        return [each.result for each in results]

    def _call(
        self,
        session: EngineSession,
        weights: Weights,
        jobs: Sequence[Job],
        admit: Callable[[PackCode], None],
        keeps_changes: bool,
        exact_kernel: str | None = None,
    ) -> list[Outcome]:
        choice = self._choice(session, jobs)
        taken = jobs[: choice.split.jobs]
        code = self._send(session, weights, tuple(each.call for each in taken))
        if code and self.plan.stages > 1:
            raise NoStagesError("another pack's code runs inside the model")
        admit(code)
        self._has_code = bool(code)
        if others := self._place(session, choice, jobs):
            return self._call(session, weights, others, admit, keeps_changes, exact_kernel)
        self._was_answered, self._may_have_written = False, True
        answers = self._make_calls(session, choice, jobs, keeps_changes, exact_kernel)
        leaders = [each for each in answers if each.content is not None]
        if len({(each.next_number, each.history if code else 0) for each in answers}) > 1 and len(leaders) == 1:
            raise EngineError(DIVERGES)
        if not keeps_changes:
            self._may_have_written = any(each.keeps_state for each in answers)
            return list(map(self._read_alone, leaders))
        outcome = self._read(leaders[0])
        self._note_ranks(session, leaders[0])
        self._next_number, self._was_answered, self._may_have_written = leaders[0].next_number, True, False
        for override in outcome.reassigned:
            setattr(*override)
        assert outcome.randomness is not None
        outcome.randomness.restore(self._heap.device)
        return [outcome]

    def _note_ranks(self, session: EngineSession, answer: m.EngineAnswer) -> None:
        self._holders = self._ranks if answer.keeps_shards else ()
        if len(self._ranks) < session.workers:
            self._unseen |= dict.fromkeys(range(self._next_number, answer.next_number, -1), self._ranks)
            self._current = self._ranks if answer.keeps_state else self._current

    def _send(self, session: EngineSession, weights: Weights, calls: tuple[Call, ...], waits: bool = True) -> PackCode:
        """With no `calls`, the workers only let go of the last ones' arguments."""
        self._is_whole, self._weights = False, weights
        self._patches = tuple((each.options, each.overrides) for each in calls) or self._patches
        try:
            update, dropped, code = self._write(weights, calls)
        except (MirrorError, ParallelDiTError, StartAgainError):
            raise
        except Exception as error:
            raise MirrorError(f"a patch that cannot be sent to the workers ({error!r:.200})") from error
        ranks = self._current and list(self._current)
        fields = {"dropped": dropped, "first_number": self._next_number, "was_answered": self._was_answered}
        session.update(_as_tensor(update.pickled), update.blobs, self._is_first, waits, ranks=ranks, **fields)
        self._is_whole, self._is_first, self._was_answered, self._may_have_written = True, False, True, False
        return code

    def _write(self, weights: Weights, calls: tuple[Call, ...]) -> tuple[Update, list[int], PackCode]:
        heap, writer = self._heap, Writer(self._heap)
        if self._may_have_written:
            heap.watch_all()
        for node in heap.of_kind(STORAGES) if self._may_have_written else ():
            node.fingerprint = None
        self._note_weights(weights, calls)
        changed = heap.changed()
        writer.value(weights)
        writer.value(calls)
        writer.changes(changed)
        overrides = (*weights.overrides, *(each for call in calls for each in call.overrides))
        dropped = heap.collect((weights, self._patches), calls, everything=True) if self._is_first or not calls else []
        library_globals: Overrides = ()
        # A global may hold further code, which names further globals.
        while calls and heap.pack_code() and len(found := self._libraries.find()) != len(library_globals):
            writer.value(library_globals := found)
        dropped += heap.collect((weights, self._patches, library_globals), calls, everything=False)
        code = heap.pack_code() | {(owner, name) for owner, name, _ in overrides}
        writer.value(library_globals if code else None)
        writer.values_of(heap.rewritten(weights_too=self._is_first))
        if calls:
            heap.set_aside_unused()
        for ranks in map(self._unseen.__getitem__, writer.named & self._unseen.keys()):
            if not (current := [each for each in self._current or ranks if each in ranks]):
                raise StartAgainError
            self._current = current
        self._unseen = {number: ranks for number, ranks in self._unseen.items() if number in heap.nodes}
        return writer.finish(), dropped, code

    def _note_weights(self, weights: Weights, calls: tuple[Call, ...]) -> None:
        sources = [weights, *(each.hook_patches for each in calls)]
        if new := [each for each in sources if each and not any(each is known for known in self._weights_of)]:
            self._weights_of += new
            parts = (
                (*weights_in(each.tree), each.patches) if type(each) is Weights else each for each in self._weights_of
            )
            self._heap.set_weights(tensors_in(list(parts)))

    def _read(self, answer: m.EngineAnswer) -> Outcome:
        return read_update(self._heap, Update(cast(Tensor, answer.content).numpy().tobytes(), answer.blobs))[0]

    def _read_alone(self, answer: m.EngineAnswer) -> Outcome:
        """An answer whose objects the workers have not kept. Those of several jobs are numbered alike."""
        outcome = self._read(answer)
        self._heap.drop([number for number in self._heap.nodes if number <= self._next_number])
        return outcome

    @contextmanager
    def _session(self) -> Iterator[EngineSession]:
        if not self._is_whole:
            self._pool.unload(self.spec)
        try:
            with self._pool.engine(self.spec, self._name, self._opening, self.plan) as session:
                if session.identity is not self._identity:
                    self._start_heap()
                    self._identity, self._is_first, self._weights_of = session.identity, True, []
                yield session
        except (EngineError, MirrorError) as error:
            raise UnsupportedError(str(error)) from error

    def _fetch(self, tensor: remote.RemoteTensor) -> None:
        """Bring back a tensor, and those that share its memory."""
        nodes = [node for node in self._heap.of_kind(REMOTE) if node.value.memory is tensor.memory]
        if not nodes or not self._pool.holds(self.spec):
            _lost(tensor)
        with self._pool.engine(self.spec, self._name, self._opening, self.plan) as session:
            data = session.fetch(
                [node.number for node in nodes], self._was_answered, self._current and list(self._current)
            )
        remote.unpack(data, [node.value for node in nodes])
        for node in nodes:
            self._heap.make_ordinary(node)

    def _fetch_all(self) -> None:
        with suppress(ParallelDiTError):
            for tensor in [node.value for node in self._heap.of_kind(REMOTE)]:
                tensor.fetched()

    def end_run(self) -> None:
        """Bring back what patches still keep in the workers, which may be gone by the next run, and free the rest."""
        if not self._is_first:
            if not (self._was_answered and self._is_whole):
                self._fetch_all()
            with suppress(ParallelDiTError, StartAgainError):
                if self._is_whole and self._pool.holds(self.spec):
                    with self._session() as session:
                        self._send(session, self._weights, ())
            self._fetch_all()
            self._heap.watch_all()
            for node in self._heap.of_kind(self._heap.classifier.tensors):
                remote.become_plain(node.value)
        self._begin_run()

    def unload(self) -> None:
        super().unload()
        self._start_heap()
        self._identity, self._patches = None, ()


def _lost(tensor: Tensor) -> None:
    raise WorkerError(
        "A patch kept a tensor in the workers, and they have stopped since. Use Free model and node cache, and queue "
        "the prompt again."
    )
