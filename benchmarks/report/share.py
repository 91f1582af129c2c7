"""Times one worker's share of a step, on a link that costs nothing. The other workers do not exist, and never lag.

It is given a device and the path of a saved call on stdin, and prints the seconds by the number of workers, as JSON.
"""

import json
import statistics
import sys
import time

import torch

from ...dist_backend.models.families.record import PER_STEP_INPUTS
from ...dist_backend.pool import ModelSpec
from ...dist_backend.protocol.codec import map_leaves
from ...dist_backend.weights import quantisation
from ...dist_backend.weights.patches import Merge, Patch
from ...dist_backend.worker.device import Device
from ..one_rank import FreeLink, OneRank

_WORKERS = (2, 4, 8)
_STEPS = 3


def measure(name: str, path: str) -> dict[int, float]:
    call, device = torch.load(path, map_location="cpu", weights_only=True), Device(name)
    quantisation.kitchen()
    patches = {
        name: [Patch(**each | {"merge": Merge(**each["merge"])}) for each in listed]
        for name, listed in call["patches"].items()
    }
    rank = OneRank(ModelSpec(**call["spec"]), device, patches)
    # As on a worker, only what changes at each step has still to reach the device.
    inputs = {
        key: each if key in PER_STEP_INPUTS else map_leaves(rank.hold, each) for key, each in call["inputs"].items()
    }
    seconds = {}
    for count in (1, *_WORKERS):
        rank.join(FreeLink(count, device.torch) if count > 1 else None)
        times = []
        for _ in range(1 + _STEPS):
            started = time.perf_counter()
            rank.step(inputs)
            times.append(time.perf_counter() - started)
        seconds[count] = statistics.median(times[1:])
    return seconds


if __name__ == "__main__":
    print(json.dumps(measure(*json.load(sys.stdin))))
