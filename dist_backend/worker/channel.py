"""A worker's end of the pipes. Its threads answer the parent whatever the main thread is doing."""

import logging
import os
import queue
import threading
import time
from typing import IO, NoReturn

from ..protocol.codec import GREETING, Message, pack_message, read_message, write_frame
from ..protocol.messages import NO_REPLY, Pause, Paused, StopAfter, UseKernel, WhichKernel
from .progress import Progress

HEARTBEAT_SECONDS = 0.25


def _exit(code: int = 0) -> NoReturn:
    # No clean-up: it could block on a dead peer, and a worker owns nothing that outlives it.
    os._exit(code)


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], progress: Progress) -> None:
        self._incoming, self._outgoing, self._progress = incoming, outgoing, progress
        self._writing = threading.Lock()
        self._requests: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._kernel_names: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        write_frame(outgoing, [GREETING])
        for target in (self._listen, self._send_heartbeats):
            threading.Thread(target=target, daemon=True).start()

    def next_request(self) -> tuple[int, Message]:
        return self._requests.get()

    def agree_on_kernel(self, question: str, proposal: str | None, rejected: str | None) -> str | None:
        self.send(NO_REPLY, WhichKernel(question, proposal, rejected))
        return self._kernel_names.get()

    def send(self, request: int, message: Message) -> None:
        pieces = pack_message(request, message)
        try:
            with self._writing:
                write_frame(self._outgoing, pieces)
        except OSError:
            _exit()

    def _listen(self) -> None:
        try:
            while True:
                self._receive(*read_message(self._incoming))
        except EOFError:
            _exit()
        except BaseException:
            logging.getLogger(__name__).exception("The parent's message cannot be read.")
            _exit(1)

    def _receive(self, request: int, message: Message) -> None:
        if isinstance(message, Pause):
            self.send(request, Paused(self._progress.pause(request)))
        elif isinstance(message, StopAfter):
            self._progress.stop_after(message.passed)
        elif isinstance(message, UseKernel):
            self._kernel_names.put(message.name)
        else:
            self._requests.put((request, message))

    def _send_heartbeats(self) -> None:
        while True:
            self.send(*self._progress.heartbeat())
            time.sleep(HEARTBEAT_SECONDS)
