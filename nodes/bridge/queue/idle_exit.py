"""Ending the workers once no prompt has run for a while, if the operator has asked for that."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ....dist_backend.errors import InputError
from ....dist_backend.planning.config import idle_seconds
from ..remote import POOL


class IdleExit:
    def __init__(self) -> None:
        # Held while a prompt runs, so that none starts on workers that are being ended.
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None

    @contextmanager
    def prompt(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._start_timer()

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        # The loaders report a bad value.
        with suppress(InputError):
            if (seconds := idle_seconds()) and POOL.running_plan():
                self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._expire, [seconds])
                self._timer.daemon = True
                self._timer.start()

    def _expire(self, seconds: float) -> None:
        with self._lock:
            if self._timer is threading.current_thread() and POOL.running_plan():
                logging.info("Parallel DiT: the workers exit, after %g s with no prompt.", seconds)
                POOL.release_when_idle()
