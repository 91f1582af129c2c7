"""Which attention kernel the workers use for each class of shapes. The first to time the candidates decides for all.

The choice goes through the parent and not a collective, because workers meet a class at different times, or never.
"""

import contextlib
import hashlib
import json
import threading
from pathlib import Path

from ..planning.config import cache_folder
from .logs import log

_VERSION = 1


class KernelChoices:
    def __init__(self) -> None:
        # Each worker's messages arrive on a thread of their own.
        self._lock = threading.Lock()
        self._chosen: dict[str, str | None] = {}

    def agree(self, question: str, proposal: str | None, rejected: str | None) -> str | None:
        """The agreed kernel. `proposal` is adopted if there is none yet, or if the worker `rejected` the agreed one."""
        with self._lock:
            if question not in self._chosen:
                self._chosen[question] = _read(question)
            if proposal and self._chosen[question] in (None, rejected):
                self._chosen[question] = proposal
                _write(question, proposal)
            return self._chosen[question]


def _path(question: str) -> Path:
    return cache_folder() / "kernels" / f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.json"


def _read(question: str) -> str | None:
    """The saved choice, or None if its file is missing or damaged, in which case the kernels are timed again."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        saved = json.loads(_path(question).read_bytes())
        if saved["version"] == _VERSION and saved["question"] == question:
            return str(saved["kernel"])
    return None


def _write(question: str, kernel: str) -> None:
    path = _path(question)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": _VERSION, "question": question, "kernel": kernel}))
    except OSError as error:
        log.warning(
            "Parallel DiT: the choice of an attention kernel cannot be saved, and will be timed again: %s", error
        )
