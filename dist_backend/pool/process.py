"""One worker process and the threads on its three pipes. Nothing here ever blocks on the worker."""

import contextlib
import itertools
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO

from ..protocol.codec import GREETING, Blob, Message, ProtocolError, read_message, write_frame
from ..utils import system

_BOOT = Path(__file__).resolve().parents[1] / "worker" / "boot.py"
_TAIL_LINES = 64
EXIT_SECONDS = 2.0

# Called from a thread with (rank, a line of output), (rank, request, message) and (rank, how it ended, last output).
OnLine = Callable[[int, str], None]
OnMessage = Callable[[int, int, Message], None]
OnExit = Callable[[int, str, str], None]


class WorkerProcess:
    """The pipes are the worker's only way in, and their closing is how it learns that the parent has gone."""

    def __init__(
        self, rank: int, environment: dict[str, str], on_line: OnLine, on_message: OnMessage, on_exit: OnExit
    ) -> None:
        self._rank, self._on_line, self._on_message, self._on_exit = rank, on_line, on_message, on_exit
        self._outbox: queue.SimpleQueue[Sequence[Blob] | None] = queue.SimpleQueue()
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        started: Future[subprocess.Popen[bytes]] = Future()
        self._thread("read", self._run, environment, started)
        self._process = started.result()
        self.pid = self._process.pid

    def send(self, pieces: Sequence[Blob]) -> None:
        self._outbox.put(pieces)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        # A process stuck in a driver can outlast SIGKILL, and must not block the prompt queue.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)

    def _thread(self, role: str, target: Callable[..., None], *args: object) -> threading.Thread:
        thread = threading.Thread(target=target, args=args, name=f"parallel-dit-{self._rank}-{role}", daemon=True)
        thread.start()
        return thread

    def _run(self, environment: dict[str, str], started: "Future[subprocess.Popen[bytes]]") -> None:
        # Started here because `die_with_parent` follows the starting thread, and this one lasts as long as the worker.
        flags = ["-s"] if sys.flags.no_user_site else []
        try:
            process = subprocess.Popen(
                [sys.executable, *flags, str(_BOOT), str(self._rank)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                **system.own_process_group(),
            )
        except Exception as error:
            started.set_exception(error)
            return
        assert process.stdin and process.stdout and process.stderr
        system.widen_pipe(process.stdin)
        system.widen_pipe(process.stdout)
        self._thread("write", self._write, process.stdin)
        relay = self._thread("log", self._relay, process.stderr)
        with system.killed_with_this_process(process.pid):
            started.set_result(process)
            how = self._read(process, process.stdout)
        self._outbox.put(None)
        relay.join(0.5)
        self._on_exit(self._rank, how, "\n".join(list(self._tail)))
        process.wait()

    def _read(self, process: "subprocess.Popen[bytes]", pipe: IO[bytes]) -> str:
        """Pass on the worker's messages until there are no more, and return how it ended."""
        try:
            with pipe:
                self._log_lines(itertools.takewhile(lambda line: not line.endswith(GREETING), pipe))
                while True:
                    self._on_message(self._rank, *read_message(pipe))
        except (ProtocolError, MemoryError) as error:
            return f"sent something unreadable ({error!r})"
        except (EOFError, OSError):
            try:
                return system.describe_exit(process.wait(EXIT_SECONDS))
            except subprocess.TimeoutExpired:
                return "closed its pipe"

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while (pieces := self._outbox.get()) is not None:
                write_frame(pipe, pieces)
                del pieces

    def _relay(self, pipe: IO[bytes]) -> None:
        with pipe:
            self._log_lines(pipe)

    def _log_lines(self, lines: Iterable[bytes]) -> None:
        for raw in lines:
            if line := raw.decode(errors="replace").rstrip():
                self._tail.append(line)
                self._on_line(self._rank, line)
