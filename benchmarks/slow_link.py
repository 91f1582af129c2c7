"""Measuring over a loopback limited to 400 Mbit/s, which gives a core about a GPU's ratio of compute to PCIe.

The limit is set in a network namespace of the measurement's own, never on the machine's loopback.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from ..dist_backend.errors import ParallelDiTError
from ..dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from .report.children import module_command

NEEDS = "a network namespace for the slow link"
MEGABITS = 400
_UNSHARE = ("unshare", "--net", "--map-root-user")
_LIMIT = "ip link set lo up && tc qdisc add dev lo root tbf rate {}mbit burst 128kb latency 200ms"


def is_available() -> bool:
    probe = [*_UNSHARE, "sh", "-c", _LIMIT.format(MEGABITS)]
    return bool(shutil.which("unshare")) and not subprocess.run(probe, capture_output=True).returncode


def on_slow_link(function: Callable[..., Any], *arguments: Any, megabits: int = MEGABITS) -> Any:
    """Call a function of this package in a new process on the slow link. Its arguments and result are JSON data."""
    call = module_command(__name__, function.__module__, function.__name__, json.dumps(arguments))
    # Shared memory would go round the limit.
    environment = os.environ | {TRANSPORT_VARIABLE: "gloo"}
    command = [*_UNSHARE, "sh", "-c", f'{_LIMIT.format(megabits)} && exec "$@"', "sh", *call]
    result = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    if result.returncode:
        raise ParallelDiTError("The measurement on the slow link failed. Its output is above.")
    return json.loads(result.stdout.splitlines()[-1])


def on_gpus_or_slow_link(device: str, absent: list[str], function: Callable[..., Any], *arguments: Any) -> Any:
    """The figures that `function` returns. The CPU needs the slow link, and without it `absent` gets a note."""
    if device != "cpu":
        return function(*arguments)
    if is_available():
        return on_slow_link(function, *arguments)
    absent.append(NEEDS)
    return []


if __name__ == "__main__":
    print(json.dumps(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))))
