"""The client's side of a pool on other machines."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, WorkerError
from ..planning.config import ParallelConfig
from ..planning.plan import Machines, Plan, make_plan
from ..protocol import messages as m
from ..protocol.codec import Blob, ProtocolError, read_message
from ..protocol.connection import SILENCE_SECONDS, Connection, WrongSecretError, code_version
from ..utils.envs import SECRET_VARIABLE, address_of, read_secret
from .link_settings import LinkSettings
from .process import EXIT_SECONDS, OnExit, OnLine, OnMessage

_CONNECT_SECONDS = 5.0


@dataclass(frozen=True)
class RemoteRank:
    """Where to reach the agent of one rank of a pool."""

    pool: str
    rank: int
    host: str
    port: int
    device: str


def plan_for(config: ParallelConfig) -> Plan:
    """As `make_plan`, after asking the config's pool, if it names one, what machines it has."""
    return make_plan(config, machines=look_up(config.pool_name)[0] if config.pool_name else None)


def look_up(pool: str) -> tuple[Machines, list[RemoteRank]]:
    connection, answer = _greet(pool, *address_of(pool))
    connection.close()
    roster = answer["roster"]
    kinds = {(each["machine"], each["device"] == "cpu", each["torch"].partition("+")[0]) for each in roster}
    if len(kinds) > 1:
        found = {f"{each['host']} has {each['machine']} worker(s) on torch {each['torch']}" for each in roster}
        raise InputError(
            f"The machines of the pool {pool} differ: {', and '.join(sorted(found))}. Give each the same torch, the "
            "same --nproc-per-node, and either GPUs or the CPU."
        )
    members = [RemoteRank(pool, rank, each["host"], each["port"], each["device"]) for rank, each in enumerate(roster)]
    here = tuple(sorted({member.device for member in members if _is_this_machine(member.host)}))
    # Sorted, since torchrun may put the machines in another order at each restart.
    size = roster[0]["machine"]
    by_machine = sorted([each.device for each in members[at : at + size]] for at in range(0, len(members), size))
    return Machines(pool, tuple(device for machine in by_machine for device in machine), size, here), members


def _is_this_machine(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind((address, 0))
        return True
    return False


def _greet(pool: str, host: str, port: int, **greeting: Any) -> tuple[Connection, dict[str, Any]]:
    secret, who = read_secret(), f"The pool {pool}, at {host}:{port},"
    with contextlib.ExitStack() as stack:
        try:
            connection = Connection(stack.enter_context(socket.create_connection((host, port), _CONNECT_SECONDS)))
            stack.callback(connection.close)
            connection.authenticate(secret, is_agent=False)
            connection.say(version=code_version(), **greeting)
            answer = connection.hear()
        except WrongSecretError:
            raise InputError(f"{who} has another secret. Give {SECRET_VARIABLE} the same value on both.") from None
        except (OSError, EOFError, ProtocolError) as error:
            why = getattr(error, "strerror", None) or str(error) or "it hung up"
            raise WorkerError(
                f"{who} does not answer ({why}). Check that machine, its torchrun and the link."
            ) from None
        if "refusal" in answer:
            raise WorkerError(f"{who} refused. {answer['refusal']}")
        stack.pop_all()
    return connection, answer


class RemoteWorker:
    """A worker on another machine, used like a `WorkerProcess`. Closing the connection is what ends it."""

    def __init__(
        self, peer: RemoteRank, client: str, link: LinkSettings, on_line: OnLine, on_message: OnMessage, on_exit: OnExit
    ) -> None:
        self._rank, self._on_line, self._on_message, self._on_exit = peer.rank, on_line, on_message, on_exit
        greeting = {"rank": self._rank, "client": client, "peer_to_peer": link.peer_to_peer, "nccl_shm": link.nccl_shm}
        self._connection, answer = _greet(peer.pool, peer.host, peer.port, **greeting)
        self.pid: int = answer["pid"]
        self._outbox: queue.SimpleQueue[Sequence[Blob] | None] = queue.SimpleQueue()
        self._has_ended, self._give_up_at = threading.Event(), 0.0
        for role, target in (("read", self._run), ("write", self._write)):
            threading.Thread(target=target, name=f"parallel-dit-{self._rank}-{role}", daemon=True).start()

    def send(self, pieces: Sequence[Blob]) -> None:
        self._outbox.put(pieces)

    def kill(self) -> None:
        self._give_up_at = self._give_up_at or time.monotonic() + EXIT_SECONDS
        self._connection.hang_up(socket.SHUT_WR)

    def wait(self) -> None:
        self._has_ended.wait(self._give_up_at - time.monotonic())

    def _run(self) -> None:
        ending = self._read()
        self._outbox.put(None)
        self._connection.close()
        self._has_ended.set()
        self._on_exit(self._rank, ending.how, ending.output)

    def _read(self) -> m.Exited:
        advice = "check that machine, its torchrun and the link"
        try:
            while True:
                request, message = read_message(self._connection.incoming)
                if isinstance(message, m.Exited):
                    return message
                if isinstance(message, m.LogLine):
                    self._on_line(self._rank, message.line)
                elif not isinstance(message, m.KeepAlive):
                    self._on_message(self._rank, request, message)
        except TimeoutError:
            return m.Exited(f"was lost, after {SILENCE_SECONDS:g} s of silence: {advice}", "")
        except (EOFError, OSError, ProtocolError, MemoryError):
            return m.Exited(f"was lost, when its connection broke: {advice}", "")

    def _write(self) -> None:
        try:
            while (pieces := self._outbox.get()) is not None:
                self._connection.send(pieces)
                del pieces
        except (OSError, ValueError):
            self._connection.hang_up()
