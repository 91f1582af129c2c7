"""A network of the tests' own."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys

_NEW_NETWORK = 0x40000000


@contextlib.contextmanager
def private_network():
    """Moves this thread, and whatever it starts, into a new network namespace. Gives False where it may not."""
    if sys.platform != "linux" or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        yield False
        return
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        if os.environ.get("TEST_ON_LOOPBACK") or libc.unshare(_NEW_NETWORK):
            yield False
            return
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield True
        finally:
            assert libc.setns(before.fileno(), _NEW_NETWORK) == 0
