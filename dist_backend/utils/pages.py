"""Asking the operating system whether pages of memory have been written to, which is far quicker than reading them."""

import ctypes
import functools
import mmap
import os
import platform
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# Bits of the top byte of a page's entry in /proc/self/pagemap.
_PRESENT_OR_SWAPPED, _OF_A_FILE, _WRITE_PROTECTED = 0xC0, 0x20, 0x02
_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_UFFD_API, _UFFD_USER_MODE_ONLY, _UFFD_FEATURE_WP_ASYNC, _UFFD_REGISTER_WP = 0xAA, 1, 1 << 15, 2
_MEM_MAPPED, _PAGE_READONLY, _PAGE_WRITECOPY = 0x40000, 0x02, 0x08
# The ranges that are write-protected, each with an object that tells this time from an earlier one.
_PROTECTED: dict[tuple[int, int], object] = {}


def is_unwritten(address: int, size: int) -> bool:
    """Whether these bytes are surely still those of the file that they were mapped from."""
    return _reports_writes() and _is_unwritten(address, size)


def _is_unwritten(address: int, size: int) -> bool:
    if sys.platform == "win32":
        # MEMORY_BASIC_INFORMATION, of the run of pages that have the first one's protection.
        found = ctypes.create_string_buffer(48)
        ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), found, ctypes.c_size_t(len(found)))
        start, length, protection, kind = struct.unpack("<Q16xQ4xII4x", found.raw)
        is_as_mapped = kind == _MEM_MAPPED and protection in (_PAGE_READONLY, _PAGE_WRITECOPY)
        return is_as_mapped and address + size <= start + length
    if (access := _access(address, size)) != "rw-p":
        return access in ("r--p", "r--s")
    return not any(each & _PRESENT_OR_SWAPPED and not each & _OF_A_FILE for each in _page_flags(address, size))


@functools.cache
def _reports_writes() -> bool:
    """Sandboxes, and Wine, may call every page unwritten."""
    try:
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(mmap.PAGESIZE))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as page:
                address = ctypes.addressof(ctypes.c_char.from_buffer(page))
                before, page[0] = _is_unwritten(address, 1), 1
                return before and not _is_unwritten(address, 1)
    except OSError:
        return False


def _page_flags(address: int, size: int) -> set[int]:
    first, stop = address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb") as pages:
        pages.seek(8 * first)
        return set(pages.read(8 * (stop - first))[7::8])


@functools.lru_cache(1)
def _mappings(second: int) -> list[tuple[int, int, str]]:
    """Each one's start, end and permissions. Neighbours that have the same permissions are joined."""
    found: list[tuple[int, int, str]] = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access = line[:64].decode("latin-1").split()[:2]
        start, stop = (int(each, 16) for each in span.split("-"))
        found.append((found.pop()[0] if found and found[-1][1:] == (start, access) else start, stop, access))
    return found


def _access(address: int, size: int) -> str | None:
    for _ in range(2):
        for start, stop, access in _mappings(int(time.monotonic())):
            if start <= address <= stop - size:
                return access
        _mappings.cache_clear()
    return None


def write_protect(address: int, size: int) -> Callable[[], bool] | None:
    """Have Linux note writes to these whole pages. Returns a test for "none since", or None where it cannot.

    It takes Linux 6.7 and userfaultfd, which containers often forbid. A write goes ahead as it always would.
    """
    if sys.platform != "linux" or not _reports_writes() or _access(address, size) != "rw-p":
        return None
    import fcntl

    # Protecting a page again wipes out what an earlier test would have seen.
    for start, length in [each for each in _PROTECTED if address - each[1] < each[0] < address + size]:
        del _PROTECTED[start, length]
    try:
        fcntl.ioctl(_userfaultfd(), _UFFDIO_REGISTER, struct.pack("4Q", address, size, _UFFD_REGISTER_WP, 0))
        fcntl.ioctl(_userfaultfd(), _UFFDIO_WRITEPROTECT, struct.pack("3Q", address, size, 1))
    except OSError:
        return None
    _PROTECTED[address, size] = mark = object()

    def is_intact() -> bool:
        is_ours = _PROTECTED.get((address, size)) is mark
        return is_ours and all(each & _WRITE_PROTECTED for each in _page_flags(address, size))

    return is_intact


@functools.cache
def _userfaultfd() -> int:
    assert sys.platform == "linux"
    import fcntl

    number = _SYS_USERFAULTFD.get(platform.machine(), -1)
    if (descriptor := ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)) < 0:
        raise OSError("There is no userfaultfd.")
    try:
        fcntl.ioctl(descriptor, _UFFDIO_API, struct.pack("3Q", _UFFD_API, _UFFD_FEATURE_WP_ASYNC, 0))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
