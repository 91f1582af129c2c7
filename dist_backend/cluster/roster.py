"""Where a pool's agents are. Each writes its own entry into the store of torchrun's rendezvous."""

import datetime
import hmac
import json
import os
from dataclasses import dataclass
from typing import Any

from torch.distributed import DistError, TCPStore

from ..errors import InputError, WorkerError

_AT_START, _WHEN_ASKED = datetime.timedelta(minutes=5), datetime.timedelta(seconds=3)


@dataclass(frozen=True)
class TorchrunEnv:
    """What torchrun tells a process."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    store: tuple[str, int]
    agent_has_store: bool

    @classmethod
    def from_environment(cls) -> "TorchrunEnv":
        try:
            names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"
            rank, size, local_rank, local_size, port = (int(os.environ[name]) for name in names)
            is_shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            return cls(rank, size, local_rank, local_size, (os.environ["MASTER_ADDR"], port), is_shared)
        except (KeyError, ValueError):
            raise InputError(
                "Start this command through torchrun, on each machine. "
                "docs/recipes.md has the command line and the settings that it needs."
            ) from None


class Roster:
    """The agents' entries. They are signed and read afresh, as the store is open to anyone and outlasts restarts."""

    def __init__(self, env: TorchrunEnv, secret: bytes, entry: dict[str, Any]) -> None:
        self._env, self._secret = env, secret
        is_host = env.rank == 0 and not env.agent_has_store
        self._store = TCPStore(*env.store, is_master=is_host, timeout=_AT_START, wait_for_workers=False)
        text = json.dumps(entry).encode()
        self._store.set(_key(env.rank), (self._signature(env.rank, text) + b" " + text).decode())

    def read(self) -> list[dict[str, Any]]:
        keys = [_key(rank) for rank in range(self._env.size)]
        try:
            # A connection of its own, because one that has timed out cannot be used again.
            values = TCPStore(*self._env.store, timeout=_WHEN_ASKED).multi_get(keys)
        except DistError:
            raise WorkerError("Not all of its machines have joined. Check torchrun on each, and try again.") from None
        entries = []
        for rank, value in enumerate(values):
            signature, _, text = bytes(value).partition(b" ")
            if not hmac.compare_digest(signature, self._signature(rank, text)):
                raise WorkerError(f"Its rank {rank} has another secret than the others. Give every machine the same.")
            entries.append(json.loads(text))
        return entries

    def _signature(self, rank: int, text: bytes) -> bytes:
        return hmac.new(self._secret, _key(rank).encode() + text, "sha256").hexdigest().encode()


def _key(rank: int) -> str:
    return f"parallel-dit/agent/{rank}"
