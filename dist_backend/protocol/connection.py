"""A socket between a client and an agent. No frame is read until both ends have shown that they know the secret."""

import contextlib
import functools
import hashlib
import socket
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import AuthenticationError, answer_challenge, deliver_challenge  # type: ignore[attr-defined]
from pathlib import Path
from typing import Any

from .codec import Blob, ProtocolError, pack_frame, read_frame, write_frame

# How often an agent sends a keep-alive, and after how long without a byte the machine or the link counts as lost.
TICK_SECONDS = 1.0
SILENCE_SECONDS = 10.0


class WrongSecretError(ProtocolError):
    """The other end has another secret, or is not Parallel DiT."""


@functools.cache
def code_version() -> str:
    """A hash of the backend's source, which differs for any two versions, released or not. Line endings are ignored."""
    root, digest = Path(__file__).resolve().parents[1], hashlib.sha256()
    for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py")):
        digest.update(name.encode() + (root / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


class Connection:
    def __init__(self, raw: socket.socket) -> None:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        raw.settimeout(SILENCE_SECONDS)
        self._socket, self._writing = raw, threading.Lock()
        self.incoming, self._outgoing = raw.makefile("rb"), raw.makefile("wb")

    def authenticate(self, secret: bytes, is_agent: bool) -> None:
        """The standard library's HMAC challenge, in both directions. An agent answers only after the client has."""
        steps = (deliver_challenge, answer_challenge) if is_agent else (answer_challenge, deliver_challenge)
        try:
            for step in steps:
                step(self, secret)  # type: ignore[arg-type]
        except (AuthenticationError, AssertionError):
            raise WrongSecretError("The secrets differ.") from None

    def send_bytes(self, data: bytes) -> None:
        """The standard library's challenge calls this and `recv_bytes`."""
        self.send([bytes([len(data)]) + data])

    def recv_bytes(self, most: int) -> bytes:
        if not (length := self.incoming.read(1)):
            raise EOFError
        return self.incoming.read(min(length[0], most))

    def send(self, pieces: Sequence[Blob]) -> None:
        with self._writing:
            write_frame(self._outgoing, pieces)

    def say(self, **content: Any) -> None:
        """Send a greeting or its answer. These are plain JSON, not `Message`s, so that every version can read them."""
        self.send(pack_frame(content, []))

    def hear(self) -> dict[str, Any]:
        if not isinstance(content := read_frame(self.incoming)[0], dict):
            raise ProtocolError("A greeting is not a JSON object.")
        return content

    def wait_while_acknowledged(self) -> None:
        """Drop the read timeout: an agent's client may be silent for days. A lost one stops acknowledging packets."""
        self._socket.settimeout(None)
        if sys.platform == "linux":
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * SILENCE_SECONDS))

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """Shut the socket down. Safe from any thread, and wakes one that is reading or writing."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def close(self) -> None:
        self.hang_up()
        for each in (self.incoming, self._outgoing, self._socket):
            with contextlib.suppress(OSError):
                each.close()
