"""Turning what went wrong on the workers into one error: the first real cause, and what to do."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import InputError, OutOfMemoryError, ParallelDiTError, StallError, UnsupportedError, WorkerError
from ..planning.config import WATCHDOG_VARIABLE
from ..protocol.messages import Failed, Heartbeat

_RESTART = "The next prompt starts the workers again."
# No heartbeat for this long, or half the watchdog's timeout if that is less, means that the process is frozen.
_SILENT_SECONDS = 5.0
_CAUSE_LETTERS = 300


@dataclass
class WorkerHealth:
    """What the parent last heard from a worker."""

    heard_at: float
    last: Heartbeat = field(default_factory=lambda: Heartbeat("starting", -1, 0.0))
    # The last request that it answered.
    answered: int | None = None


class EngineError(ParallelDiTError):
    """The workers cannot make a call that the model's host might. The first line names what it has met."""


class BrokenLinkError(WorkerError):
    """An exchange failed and no worker had a better reason."""


def death(who: str, health: WorkerHealth, how: str, output: str) -> WorkerError:
    last_words = f"\n\nIts last output:\n{output}" if output else ""
    return WorkerError(f"{who} {how}. It was last {health.last.activity}. {_RESTART}{last_words}")


def first_cause(failures: Mapping[int, Failed], died: WorkerError | None, names: Sequence[str]) -> ParallelDiTError:
    """The error to raise. `failures` is in order of arrival, and a failed rank's peers report only a broken link."""
    real = [rank for rank, failure in failures.items() if failure.kind != "link"]
    if died and not real:
        return died
    rank = (real or list(failures))[0]
    failure = failures[rank]
    who, details = names[rank], f"\n\n{failure.traceback}"
    if failure.kind == "input":
        return InputError(failure.text)
    if failure.kind == "unsupported":
        return UnsupportedError(failure.text)
    if failure.kind == "engine":
        return EngineError(" ".join(failure.text.split()) + details)
    if failure.kind == "memory":
        return OutOfMemoryError(
            f"{who} ran out of memory while {failure.activity}. {_memory_advice(failure.activity)}{details}", rank
        )
    # One line is enough here, because the traceback ends with the whole text.
    cause = textwrap.shorten(failure.text.partition("\n")[0], _CAUSE_LETTERS).rstrip(".")
    if failure.kind == "link":
        advice = "Run the doctor to check the links."
        return BrokenLinkError(f"{who} lost its link while {failure.activity}: {cause}. {advice}{details}")
    advice = "Queue the prompt again. If this repeats, use the stock loader, and report the traceback."
    return WorkerError(f"{who} failed while {failure.activity}: {cause}. {advice}{details}")


def _memory_advice(activity: str) -> str:
    if "VAE" in activity:
        return "Use the tiled VAE nodes with a smaller tile_size, or list more GPUs in devices."
    if activity.startswith(("loading", "opening")):
        return "Raise fsdp_degree so that the workers share the weights, or set offload to sequential."
    return (
        "List more GPUs in devices, so that ulysses_degree or ring_degree is higher and each holds fewer tokens; "
        "make room with fsdp_degree or offload; or lower the size, the length or the batch."
    )


def stall(health: Sequence[WorkerHealth], names: Sequence[str], timeout: float, now: float) -> StallError:
    lines = []
    for rank, each in enumerate(health):
        frozen = now - each.heard_at > min(_SILENT_SECONDS, timeout / 2)
        lines.append(f"{names[rank]} {'is frozen, and was last' if frozen else 'was'} {each.last.activity}.")
    return StallError(
        f"No worker made progress for {timeout:g} s, so all were ended. {' '.join(lines)} {_RESTART} If they were "
        f"only slow, raise watchdog_seconds in the config, or {WATCHDOG_VARIABLE}."
    )
