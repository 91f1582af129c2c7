"""Giving the second of two CPU contenders half the speed, by having it share its core with a busy process."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

import psutil


def is_available() -> bool:
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1


def pin(pids: Sequence[int], first: int = 0) -> None:
    """Keep each process on a core of its own, from that one on."""
    assert sys.platform == "linux"
    for pid, core in zip(pids, sorted(os.sched_getaffinity(0))[first:], strict=False):
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})


@contextlib.contextmanager
def busy_second_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            pin([busy.pid], first=1)
            yield
        finally:
            busy.kill()
