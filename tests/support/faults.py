"""Telling sabotaged workers what to do wrong, and seeing what is left of them."""

import json
import time
from pathlib import Path

import psutil

from .comfy import wait_until
from .virtual_gpu import STARTUP


class Faults:
    def __init__(self, folder):
        self._cue = Path(folder) / "fault.json"
        self._reached = self._cue.with_suffix(".reached")
        self.environment = {"PYTHONPATH": str(STARTUP), "TEST_FAULT": str(self._cue)}

    def set(self, do, at, rank=1, seconds=0, unless=None):
        """A `rank` of None means all. `unless` names a variable whose presence in the worker mends the fault."""
        self._reached.unlink(missing_ok=True)
        draft = self._cue.with_suffix(".new")
        draft.write_text(json.dumps({"do": do, "at": at, "rank": rank, "seconds": seconds, "unless": unless}))
        draft.replace(self._cue)

    def clear(self):
        self.set(None, None)

    def reached(self):
        return self._reached.exists()

    def counts(self):
        """For two ranks, how often each has met a fault that only counts."""
        return [self._cue.with_suffix(".counts").read_text().count(rank) for rank in "01"]

    def wait(self):
        wait_until(self.reached)

    def seconds_since(self):
        return time.time() - self._reached.stat().st_mtime


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(pids, seconds=5):
    assert pids
    wait_until(lambda: not any(map(is_running, pids)), seconds)
