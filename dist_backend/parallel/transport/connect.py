"""Joining the other workers. Each first opens its own end, and the pool then passes the addresses round."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...protocol.messages import InboxAddress, StoreAddress
from ...utils.envs import ADDRESS_VARIABLE
from .inbox import Inbox
from .interface import LinkError, Transport
from .process_groups import ProcessGroups, find_rendezvous, open_rendezvous, rendezvous_in_file
from .shared_memory import SharedMemory


class Endpoint:
    def __init__(self, transport: str, rank: int, devices: Sequence[str], peer_to_peer: bool, file: str) -> None:
        """`file` is a path that the pool removes afterwards, for a rendezvous on Windows."""
        self._name, self._rank, self._devices = transport, rank, [torch.device(each) for each in devices]
        self._inbox: Inbox | None = None
        self._store: Any = None
        # For the other workers' `connect`.
        self.address: InboxAddress | StoreAddress | None = None
        if len(devices) == 1:
            return
        try:
            if transport == SharedMemory.name:
                self._inbox = Inbox(rank, self._devices, peer_to_peer)
                self.address = self._inbox.address
            elif sys.platform == "win32" and ADDRESS_VARIABLE not in os.environ:
                self._store = rendezvous_in_file(file)
            elif rank == 0:
                self._store = open_rendezvous(os.environ.get(ADDRESS_VARIABLE))
                self.address = StoreAddress(self._store.host, self._store.port)
        except OSError as error:
            raise LinkError(f"{transport} cannot be set up: {error}") from error

    def connect(self, addresses: Sequence[Any]) -> Transport | None:
        """None for a worker that is alone, which needs no process group."""
        if len(self._devices) == 1:
            return None
        if self._inbox:
            return SharedMemory(self._inbox, addresses)
        store = self._store or find_rendezvous(addresses[0].host, addresses[0].port)
        return ProcessGroups(self._name, store, self._rank, len(self._devices), self._devices[self._rank])
