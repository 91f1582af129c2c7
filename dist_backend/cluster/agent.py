"""An agent admits one client at a time, starts a worker for it, and relays the messages between the two.

A worker is ended after most failures, and after each release. Were it torchrun's own process, each of those would
use up one of the whole pool's restarts.
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ..errors import ParallelDiTError, WorkerError
from ..pool.logs import log
from ..pool.process import WorkerProcess
from ..protocol import messages as m
from ..protocol.codec import Message, ProtocolError, pack_frame, pack_message, read_frame
from ..protocol.connection import TICK_SECONDS, Connection, WrongSecretError, code_version
from .roster import Roster

_MOST_CONNECTIONS = 64
# How long a new client waits for the last one's worker to be gone.
_HANDOVER_SECONDS = 3.0


class Agent:
    def __init__(
        self, rank: int, secret: bytes, roster: Roster, environment: Callable[[bool, bool], dict[str, str]]
    ) -> None:
        """`environment` gives a worker's variables, from whether it may use peer-to-peer and /dev/shm."""
        self._rank, self._secret, self._roster, self._environment = rank, secret, roster, environment
        self._version = code_version()
        self._in_use = threading.Lock()
        self._user: tuple[Any, Connection] | None = None

    def serve(self, listener: socket.socket) -> NoReturn:
        room = threading.Semaphore(_MOST_CONNECTIONS)

        def handle(raw: socket.socket, peer: str) -> None:
            try:
                with raw, contextlib.closing(Connection(raw)) as connection:
                    self._serve_client(connection, peer)
            except WrongSecretError:
                log.warning("Refused %s, which does not know the secret.", peer)
            except (OSError, EOFError, ProtocolError) as error:
                log.info("%s has gone: %r", peer, error)
            finally:
                room.release()

        while True:
            room.acquire()
            raw, (peer, _) = listener.accept()
            threading.Thread(target=handle, args=(raw, peer), daemon=True).start()

    def _serve_client(self, connection: Connection, peer: str) -> None:
        connection.authenticate(self._secret, is_agent=True)
        greeting = connection.hear()
        try:
            if greeting.get("version") != self._version:
                raise WorkerError(
                    f"It runs version {self._version} of Parallel DiT, and this is {greeting.get('version')!s:.20}. "
                    "Install the same on every machine, and restart both."
                )
            if greeting.get("rank") is None:
                connection.say(roster=self._roster.read())
                return
            if greeting["rank"] != self._rank:
                raise WorkerError("It is starting again. Try again in a moment.")
            self._take_turn(greeting.get("client"), connection)
        except ParallelDiTError as refusal:
            log.warning("Refused %s. %s", peer, refusal)
            connection.say(refusal=str(refusal))
            return
        try:
            log.info("Rank %d serves %s.", self._rank, peer)
            options = (bool(greeting.get(name)) for name in ("peer_to_peer", "nccl_shm"))
            _WorkerRelay(self._rank, connection).run(self._environment(*options))
        finally:
            self._user = None
            self._in_use.release()

    def _take_turn(self, client: Any, connection: Connection) -> None:
        if (user := self._user) and user[0] == client:
            # The same client has dropped its earlier connection, and this end has not noticed yet.
            user[1].hang_up()
        if not self._in_use.acquire(timeout=_HANDOVER_SECONDS):
            raise WorkerError("Another client is using it. Have that one release its workers, or wait until it ends.")
        self._user = client, connection


class _WorkerRelay:
    """Runs one worker and relays its messages, until the client's connection closes."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self._rank, self._connection = rank, connection
        self._has_begun, self._has_ended = threading.Event(), threading.Event()

    def run(self, environment: dict[str, str]) -> None:
        self._connection.wait_while_acknowledged()
        worker = WorkerProcess(self._rank, environment, self._on_line, self._on_message, self._on_exit)
        try:
            self._connection.say(pid=worker.pid)
            self._has_begun.set()
            threading.Thread(target=self._keep_alive, daemon=True).start()
            while True:
                worker.send(pack_frame(*read_frame(self._connection.incoming)))
        finally:
            self._has_begun.set()
            self._has_ended.set()
            worker.kill()
            worker.wait()

    def _on_line(self, rank: int, line: str) -> None:
        log.info("[rank %d] %s", rank, line)
        self._on_message(rank, m.NO_REPLY, m.LogLine(line))

    def _keep_alive(self) -> None:
        while not self._has_ended.wait(TICK_SECONDS):
            self._on_message(self._rank, m.NO_REPLY, m.KeepAlive())

    def _on_message(self, rank: int, request: int, message: Message) -> None:
        self._has_begun.wait()
        try:
            self._connection.send(pack_message(request, message))
        except (OSError, ValueError):
            self._connection.hang_up()

    def _on_exit(self, rank: int, how: str, output: str) -> None:
        self._on_message(rank, m.NO_REPLY, m.Exited(how, output))
