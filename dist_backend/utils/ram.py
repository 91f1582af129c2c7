"""How much RAM this process can still have."""

import contextlib
import re
from pathlib import Path

import psutil

from ..errors import InputError, name_size

# Where a container sees its own limit and its use, in the two versions of Linux's control groups.
_CONTAINERS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "(?:in)?active_file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def available_ram() -> int:
    """Files' cached pages count as available. A container's limit counts too, which psutil does not know."""
    found = [psutil.virtual_memory().available]
    for folder, limit, used, cached in _CONTAINERS:
        with contextlib.suppress(OSError, ValueError):
            pages = re.findall(rf"(?m)^{cached} (\d+)", (folder / "memory.stat").read_text())
            found.append(int((folder / limit).read_text()) - int((folder / used).read_text()) + sum(map(int, pages)))
    return max(0, min(found))


def require_ram(size: int, purpose: str, remedy: str) -> None:
    """Raise if taking that much would have the system kill a process."""
    if size > (left := available_ram()) and size > (left := left + psutil.swap_memory().free):
        raise InputError(f"{purpose} takes {name_size(size)} of RAM, and {name_size(left)} is left. {remedy}")
