"""A machine with virtual GPUs, as a test sets it up and looks into it."""

import ctypes
import enum
import mmap
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import psutil
import pytest

from . import LIBRARIES_VARIABLE, MACHINE_VARIABLE, RACES_VARIABLE, STARTUP, WINDOWS_VARIABLE
from .build import libraries, unavailable

GB = 2**30
_ForEachGpu = ctypes.c_int64 * 8


class PeerToPeer(enum.IntEnum):
    ABSENT = 0
    WORKS = 1
    # The driver says that it works, and NCCL then hangs, as on many consumer boards.
    BROKEN = 2


# csrc/machine.h has the same two layouts.
class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_int64), ("used", _ForEachGpu), ("has_context", _ForEachGpu))


class _Machine(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("gpus", "capability", "peer_to_peer", "hides_other_processes")),
        ("capacity", _ForEachGpu),
        ("processes", _Process * 128),
    )


class VirtualGpus:
    """The processes that are started with its `environment` share these GPUs. Skips the test if there can be none.

    The default `capability` is an RTX 3090's. From 89 on, ComfyUI multiplies in fp8, and from 100 on in fp4.
    With `as_on_windows`, CUDA reports other processes' memory as free, ComfyUI sees only GPU 0, and there is no NCCL.
    """

    def __init__(
        self,
        folder: Path,
        count: int = 2,
        capability: int = 86,
        peer_to_peer: PeerToPeer = PeerToPeer.WORKS,
        as_on_windows: bool = False,
        is_sanitized: bool = False,
    ) -> None:
        if reason := unavailable():
            pytest.skip(reason)
        self.count, self._races, path = count, Path(folder) / "races.txt", Path(folder) / "virtual-gpus"
        path.write_bytes(_Machine(count, capability, peer_to_peer, as_on_windows))
        with path.open("r+b") as file:
            self._machine = _Machine.from_buffer(mmap.mmap(file.fileno(), 0))
        self.resize([24 * GB] * count)
        self.environment = {
            "PYTHONPATH": str(STARTUP),
            MACHINE_VARIABLE: str(path),
            LIBRARIES_VARIABLE: str(libraries()),
        }
        if as_on_windows:
            self.environment[WINDOWS_VARIABLE] = "1"
        if is_sanitized:
            self._races.write_text("")
            self.environment[RACES_VARIABLE] = str(self._races)

    def resize(self, capacities: Sequence[float]) -> None:
        """Set each GPU's bytes. Processes that are running see the change."""
        self._machine.capacity[: self.count] = [int(each) for each in capacities]

    def used(self, pid: int | None = None) -> list[int]:
        """The bytes that one process, or all, have on each GPU."""
        processes = [each for each in self._living() if pid in (None, each.pid)]
        return [sum(each.used[gpu] for each in processes) for gpu in range(self.count)]

    def contexts(self, pid: int) -> list[int]:
        """The GPUs on which that process has a CUDA context. A real one takes some hundreds of megabytes."""
        own = [each for each in self._living() if each.pid == pid]
        return [gpu for gpu in range(self.count) if any(each.has_context[gpu] for each in own)]

    def take_races(self) -> str:
        """What the stream sanitizer has reported since the last call."""
        reports = self._races.read_text()
        self._races.write_text("")
        return reports

    def for_new_processes(self, **variables: str) -> AbstractContextManager[object]:
        """Within this, whatever this process starts has these GPUs, and those variables too."""
        return mock.patch.dict(os.environ, self.environment | variables)

    def start(self, *arguments: object, **variables: str) -> "subprocess.Popen[str]":
        """Python, on these GPUs. Its two outputs are joined."""
        command, environment = [sys.executable, *map(str, arguments)], os.environ | self.environment | variables
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def _living(self) -> list[_Process]:
        return [each for each in self._machine.processes if each.pid and psutil.pid_exists(each.pid)]
