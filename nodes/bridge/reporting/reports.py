"""The report of each prompt: its outcome, how each model ran, and where the time went. It covers stock's models too."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from comfy_execution.utils import get_executing_context
from server import PromptServer

from ....dist_backend.errors import InputError
from ....dist_backend.pool.profile import RunProfile
from ....dist_backend.weights.header import short_name
from ..prompt_graph import Prompt
from ..remote import POOL
from ..ways import WAYS, WORKERS, Way, title_of
from .sampling_record import Clock, SamplingRecord
from .step_times import PARALLEL, StepTimes, graph_key
from .timing_prompt import queue_timing, sigmas_to_time

_OUTCOMES = {"execution_success": "success", "execution_interrupted": "cancelled"}
_SLOWEST_NODES = 8
_MOST_AHEAD = 256


@dataclass
class _Report:
    id: str
    prompt: Prompt
    extra_data: dict[str, Any]
    outcome: str = "error"
    error: dict[str, Any] | None = None
    seconds: float = 0
    node_seconds: dict[str, float] = field(default_factory=dict)
    samplings: dict[Hashable, SamplingRecord] = field(default_factory=dict)
    # The prompt that has been queued to time this one on one device, and why the last such one failed.
    timing: str | None = None
    timing_error: str | None = None

    @property
    def to_time(self) -> list[SamplingRecord]:
        """A sampler that another node has added to the graph cannot be queued."""
        return [each for each in self.samplings.values() if each.place == PARALLEL and each.node in self.prompt]

    def name(self, at: str) -> dict[str, str]:
        return {"node": at, "title": title_of(self.prompt.get(at, {}))}

    def describe(self, times: StepTimes) -> dict[str, Any]:
        slowest = Counter(self.node_seconds).most_common(_SLOWEST_NODES)
        return {
            "prompt_id": self.id,
            "outcome": self.outcome,
            "error": self.error,
            "seconds": self.seconds,
            "models": [self.name(each.node) | each.describe(times) for each in self.samplings.values()],
            "nodes": [self.name(at) | {"seconds": seconds} for at, seconds in slowest],
        }


class Reports:
    """The server's threads call `describe_last`, `speedup_of` and `time_one_device`, which read finished reports."""

    def __init__(self) -> None:
        self._times = StepTimes()
        self._running: _Report | None = None
        self._last: _Report | None = None
        # The latest sampling, and the pool's last run and the count of `WAYS` from before it began.
        self._record: SamplingRecord | None = None
        self._clock, self._before = Clock(), (POOL.last_run, WAYS.reports)
        # By prompt and node, the record of the sampling that it ran beside.
        self._ahead: dict[tuple[str, str], SamplingRecord] = {}
        self._on_workers: SamplingRecord | None = None

    @contextmanager
    def prompt(self, executor: Any, prompt: Prompt, prompt_id: str, extra_data: dict[str, Any]) -> Iterator[None]:
        # The rest may hold the user's keys.
        shown = {name: each for name, each in extra_data.items() if name in ("client_id", "extra_pnginfo")}
        report, started = _Report(prompt_id, prompt, shown), time.perf_counter()
        self._running = report
        try:
            yield
        finally:
            self._running = None
        event, details = executor.status_messages[-1]
        report.outcome, report.seconds = _OUTCOMES.get(event, "error"), time.perf_counter() - started
        if report.outcome == "error":
            message = str(details.get("exception_message", "")).strip()
            report.error = report.name(str(details.get("node_id"))) | {"message": message}
        executor.history_result["parallel_dit"] = report.describe(self._times)
        if self._last and self._last.timing == prompt_id:
            self._last.timing, self._last.timing_error = None, (report.error or {}).get("message")
        else:
            self._last = report

    @contextmanager
    def node(self, at: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._settle()
            if report := self._running:
                report.node_seconds[at] = report.node_seconds.get(at, 0) + time.perf_counter() - started
                ahead = self._ahead.pop((report.id, at), None)
                if ahead and all(each.node != at for each in report.samplings.values()):
                    report.samplings[at] = ahead

    def around_sampling(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        """For `CFGGuider.outer_sample`, which every sampling goes through."""

        @functools.wraps(sample)
        def outer_sample(
            guider: Any,
            noise: Any,
            latent_image: Any,
            sampler: Any,
            sigmas: Any,
            denoise_mask: Any = None,
            callback: Any = None,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            given, context = (guider, noise, latent_image, sampler), get_executing_context()
            if not (context and (report := self._running)):
                return sample(*given, sigmas, denoise_mask, callback, *args, **kwargs)
            record, clock = self._begin(report, context, guider, noise, sampler), self._clock

            def on_step(*step: Any, **named: Any) -> Any:
                clock.marks.append(time.perf_counter())
                return callback and callback(*step, **named)

            try:
                sigmas = sigmas_to_time(report.prompt, context.node_id, sigmas)
                return sample(*given, sigmas, denoise_mask, on_step, *args, **kwargs)
            except BaseException:
                record.is_complete = False
                raise
            finally:
                clock.open -= 1
                if not clock.open:
                    record.add(clock)

        return outer_sample

    def _begin(self, report: _Report, context: Any, guider: Any, noise: Any, sampler: Any) -> SamplingRecord:
        if not (self._record and self._clock.open):
            self._settle()
            at, patcher = context.node_id, guider.model_patcher
            function = getattr(sampler, "sampler_function", type(sampler))
            # Another pack's guider may keep anything there.
            is_unguided = isinstance(cfg := getattr(guider, "cfg", 1), int | float) and cfg == 1
            size = tuple(noise.shape), is_unguided, getattr(function, "__name__", "")
            name = _file_of(patcher) or type(patcher.model).__name__
            key, router = (name, size, graph_key(report.prompt, at)), getattr(patcher, "router", None)
            new = SamplingRecord(at, short_name(_file_of(patcher) or (router.spec.path if router else name)), key)
            self._record = report.samplings.setdefault((at, key), replace(new, way=Way(WORKERS)) if router else new)
            self._clock, self._before = Clock(), (POOL.last_run, WAYS.reports)
        record, clock = self._record, self._clock
        record.samplings, clock.open, clock.width = (
            record.samplings + 1,
            clock.open + 1,
            max(clock.width, clock.open + 1),
        )
        if context.prompt_id != report.id:
            self._ahead[context.prompt_id, context.node_id] = record
        return record

    def _settle(self) -> None:
        """Complete the latest record. Samplings side by side end their run on the workers only after the last one."""
        if not (record := self._record) or self._clock.open:
            return
        self._record = None
        if WAYS.last and WAYS.reports != self._before[1] and not record.way.reason:
            record.way = WAYS.last
        if POOL.last_run is not self._before[0] and not record.way.reason:
            record.profile, self._on_workers = POOL.last_run, record
        if record.place and record.pace:
            self._times.note(record.key, record.place, record.pace)
        guest = replace(record, beside=self._running.id if self._running else None)
        self._ahead = {key: guest if each is record else each for key, each in [*self._ahead.items()][-_MOST_AHEAD:]}

    def describe_last(self) -> dict[str, Any] | None:
        if not (last := self._last):
            return None
        is_queued = last.timing is not None and last.timing in _prompt_ids()
        timing = {"possible": bool(last.to_time), "queued": is_queued, "error": last.timing_error}
        return last.describe(self._times) | {"timing": timing}

    def speedup_of(self, run: RunProfile) -> float | None:
        if (record := self._on_workers) and record.profile is run and record.place == PARALLEL:
            return record.compare(self._times).speedup
        return None

    def time_one_device(self) -> str:
        """Queue the last prompt's parallel samplers on one device, unless that has been done. Returns the id."""
        if not (last := self._last) or not last.to_time:
            raise InputError("The last prompt has no parallel sampling of two steps or more. Run one first.")
        if last.timing is None or last.timing not in _prompt_ids():
            device = next(each.profile.devices[0] for each in last.to_time if each.profile)
            last.timing = queue_timing(last.prompt, last.extra_data, {each.node for each in last.to_time}, device)
            last.timing_error = None
        return last.timing


REPORTS = Reports()


def _file_of(patcher: Any) -> str | None:
    """ComfyUI's loaders note how to load a model again, and that starts with its path."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    return next((each for each in arguments[:1] if isinstance(each, str)), None)


def _prompt_ids() -> list[str]:
    running, waiting = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return [each[1] for each in (*running, *waiting)]
