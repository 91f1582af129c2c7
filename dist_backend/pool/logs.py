"""Workers' output in the parent's log: with the rank, and once when every rank says the same."""

import logging
import threading
from collections import Counter, OrderedDict

log = logging.getLogger("parallel_dit")

_REMEMBERED_LINES = 1000
_LEVELS = {"INFO": logging.INFO, "WARNING": logging.WARNING, "ERROR": logging.ERROR}


class WorkerLog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._said: OrderedDict[str, Counter[int]] = OrderedDict()

    def write(self, rank: int, line: str) -> None:
        with self._lock:
            counts = self._said.setdefault(line, Counter())
            self._said.move_to_end(line)
            if len(self._said) > _REMEMBERED_LINES:
                self._said.popitem(last=False)
            # Only the first rank to write a line for the nth time is logged.
            is_first = counts[rank] == max(counts.values(), default=0)
            counts[rank] += 1
        if is_first:
            level, _, text = line.partition(" ")
            shown = text if level in _LEVELS else line
            log.log(_LEVELS.get(level, logging.INFO), "[Parallel DiT rank %d] %s", rank, shown)
