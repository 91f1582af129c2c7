"""Other processes' memory, seen from outside."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import psutil

_SAMPLE_SECONDS = 0.01
_THRESHOLD = "MALLOC_MMAP_THRESHOLD_"


def proportional_size(pid: int) -> int:
    """PSS: resident bytes, with each shared page divided among its sharers. Only Linux has it; elsewhere, USS."""
    info = psutil.Process(pid).memory_full_info()
    return getattr(info, "pss", info.uss)


def anonymous_size(pid: int) -> int:
    """Resident bytes that are no file's pages, where the system tells those apart."""
    info = psutil.Process(pid).memory_info()
    return info.rss - getattr(info, "shared", 0)


@contextmanager
def watching(pids: Sequence[int], size_of: Callable[[int], int] = proportional_size) -> Iterator[list[int]]:
    """Yields a list that holds each process's peak size once the `with` block has ended."""
    peaks, done = [0] * len(pids), threading.Event()

    def sample() -> None:
        peaks[:] = [max(peak, size_of(pid)) for peak, pid in zip(peaks, pids, strict=True)]

    def keep_sampling() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            sample()

    thread = threading.Thread(target=keep_sampling, daemon=True)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()
    sample()


@contextmanager
def returning_freed_tensors() -> Iterator[None]:
    """Make processes started inside return freed tensors to the system. glibc would keep them and inflate the sizes."""
    before, os.environ[_THRESHOLD] = os.environ.get(_THRESHOLD), "65536"
    try:
        yield
    finally:
        del os.environ[_THRESHOLD]
        os.environ.update({_THRESHOLD: before} if before else {})
