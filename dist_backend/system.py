"""Every call that differs between operating systems. Imports nothing heavy: workers use it before torch."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

_PR_SET_PDEATHSIG = 1
_PIPE_BYTES = 2**20


def loopback_interface() -> str:
    return {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def own_process_group() -> dict[str, Any]:
    """`Popen` arguments that keep the terminal's Ctrl+C from a child, so that the parent decides its fate."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def die_with_parent() -> None:
    """Have the kernel kill this process, even a frozen one, when the thread that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Claim stdin and stdout for the protocol. Whatever a library prints afterwards goes to stderr."""
    incoming, outgoing = os.dup(0), os.dup(1)
    if sys.platform == "win32":
        import msvcrt

        for descriptor in (incoming, outgoing):
            msvcrt.setmode(descriptor, os.O_BINARY)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")


def widen_pipe(pipe: IO[bytes]) -> None:
    """A latent crosses a 1 MiB pipe with a sixteenth of the context switches."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def main_thread_cpu_seconds() -> float:
    """Where it can, this leaves out the other threads: gloo's use a little CPU even when nothing is happening."""
    if sys.platform == "linux":
        return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
    return time.process_time()


def cpu_seconds_with_children() -> float:
    import psutil

    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGKILL":
        return "was killed by SIGKILL (if nobody sent it, the system ran out of RAM: free some, or use fewer workers)"
    return f"was ended by {name}"


def return_freed_memory() -> None:
    """glibc keeps freed blocks for itself until it is asked."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def resident_memory() -> tuple[int, int]:
    """This process's resident bytes now and at their peak. Zeros where the system does not say."""
    try:
        status = Path("/proc/self/status").read_text()
    except OSError:
        return 0, 0
    kilobytes = dict(re.findall(r"(VmRSS|VmHWM):\s*(\d+)", status))
    return int(kilobytes.get("VmRSS", 0)) * 1024, int(kilobytes.get("VmHWM", 0)) * 1024


def total_memory() -> int:
    """Bytes of RAM, or zero where the system does not say."""
    if sys.platform == "win32":
        return 0
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
