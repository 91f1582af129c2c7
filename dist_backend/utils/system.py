"""The calls that differ between operating systems. Imports nothing heavy: workers use it before torch."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

# Its driver and its accounts of memory differ from Linux's. Code that only calls other functions tests `sys.platform`.
IS_WINDOWS = sys.platform == "win32"
HAS_SHARED_MEMORY = sys.platform in ("linux", "win32")
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_PIPE_BYTES = 2**20
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows: its class, its size in 32-bit words, and where its flags are.
_JOB_LIMITS, _JOB_LIMITS_WORDS, _JOB_FLAGS_WORD = 9, 36, 4
_KILL_ON_JOB_CLOSE = 0x2000
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x101


def loopback_interface() -> str:
    return {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")


def variable_at_start(name: str) -> str | None:
    """An environment variable as this process was given it, whatever it has set since."""
    if sys.platform == "win32":
        import nt

        # `os.environ` is a copy of this one.
        return {each.upper(): value for each, value in nt.environ.items()}.get(name)
    import psutil

    return psutil.Process().environ().get(name)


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


def tied_to_parent() -> dict[str, Any]:
    """`Popen` arguments for `die_with_parent` in a child that is not ours to change."""
    return {"preexec_fn": die_with_parent} if sys.platform == "linux" else {}


@contextlib.contextmanager
def killed_with_this_process(pid: int) -> Iterator[None]:
    """Windows' form of `die_with_parent`, which the parent sets up: a job that kills the child when it is closed."""
    if sys.platform != "win32":
        yield
        return
    from ctypes.wintypes import HANDLE

    kernel, limits = ctypes.WinDLL("kernel32"), (ctypes.c_uint32 * _JOB_LIMITS_WORDS)()
    kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = HANDLE
    job, limits[_JOB_FLAGS_WORD] = HANDLE(kernel.CreateJobObjectW(None, None)), _KILL_ON_JOB_CLOSE
    child = HANDLE(kernel.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid))
    # Where a job is not allowed, the child still leaves when its pipe closes.
    kernel.SetInformationJobObject(job, _JOB_LIMITS, limits, ctypes.sizeof(limits))
    kernel.AssignProcessToJobObject(job, child)
    kernel.CloseHandle(child)
    try:
        yield
    finally:
        kernel.CloseHandle(job)


def can_share_memory() -> bool:
    """Whether the ring buffers work here. They rely on x86's promise that other cores see a core's writes in order."""
    return HAS_SHARED_MEMORY and platform.machine().lower() in ("x86_64", "amd64")


def create_shared_memory(size: int) -> tuple[mmap.mmap, str]:
    """Zeroed memory, and a name for `open_shared_memory`. It has no file, even in /dev/shm, and ends with its users."""
    if sys.platform == "win32":
        name = f"parallel-dit-{uuid.uuid4().hex}"
        return mmap.mmap(-1, size, tagname=name), name
    # Not `os.memfd_create`, which conda's builds of Python lack.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"parallel-dit", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    weakref.finalize(memory := mmap.mmap(descriptor, size), os.close, descriptor)
    return memory, path_of_open_file(descriptor)


def open_shared_memory(name: str, size: int, access: int = mmap.ACCESS_WRITE, kind: Any = mmap.mmap) -> Any:
    """The name holds for as long as its maker has the mapping. `kind` may be a subclass."""
    if sys.platform == "win32":
        return kind(-1, size, tagname=name, access=access)
    with open(name, "r+b") as file:
        return kind(file.fileno(), size, access=access)


def path_of_open_file(handle: int) -> str:
    """One by which another process can open it. It is a descriptor on Linux, and a HANDLE on Windows."""
    if sys.platform == "win32":
        path = ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.GetFinalPathNameByHandleW(ctypes.c_void_p(handle), path, len(path), 0)
        return path.value
    return f"/proc/{os.getpid()}/fd/{handle}"


def free_shm_bytes() -> int | None:
    """The room in /dev/shm, where there is one."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None


def yield_core() -> None:
    if sys.platform == "win32":
        time.sleep(0)
    else:
        os.sched_yield()


def cuda_driver_library() -> str:
    return "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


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
    """Enlarge a pipe to 1 MiB, so that a latent crosses it with a sixteenth of the context switches."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def main_thread_cpu_seconds() -> float:
    """CPU time, without the other threads' where possible: gloo's use a little even when nothing is happening."""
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
    """Give freed memory back to the system, since glibc keeps it until asked."""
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
