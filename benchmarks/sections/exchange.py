"""A small exchange between two processes on the CPU, through shared memory and through gloo."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from ...dist_backend.parallel.transport.connect import Endpoint
from ...dist_backend.protocol.codec import decode, encode
from ..figures import Figure, figure
from ..report.children import module_command

_TRANSPORTS = ("shared_memory", "gloo")
_ELEMENTS = 1024
_ROUNDS = 10
_EXCHANGES = 100


def small_exchange(folder: Path) -> Figure:
    command = module_command(__name__, str(folder / "rendezvous"))
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            process = subprocess.Popen([*command, rank], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)

        def read_replies() -> list[Any]:
            return [json.loads(each.stdout.readline()) for each in ranks if each.stdout]

        for _ in _TRANSPORTS:
            addresses = json.dumps(read_replies())
            for each in ranks:
                print(addresses, file=each.stdin, flush=True)
        shared, gloo = read_replies()[0]
    ratio = statistics.median(ours / theirs for ours, theirs in zip(shared, gloo, strict=True))
    detail = " against ".join(f"{1e6 * statistics.median(each):,.0f} us" for each in (shared, gloo))
    return figure("an all-to-all of 4 kB each way: shared memory's time / gloo's", ratio, 0.333, detail)


def _seconds(rank: int, file: str) -> list[list[float]]:
    """By transport, the mean time of an exchange in each round."""
    worlds = []
    for name in _TRANSPORTS:
        endpoint = Endpoint(name, rank, ("cpu", "cpu"), False, file)
        print(json.dumps(encode(endpoint.address, [])), flush=True)
        transport = endpoint.connect(decode(json.loads(input()), []))
        assert transport is not None
        worlds.append(transport.world)
    incoming, outgoing, counts = torch.empty(2 * _ELEMENTS), torch.ones(2 * _ELEMENTS), [_ELEMENTS] * 2
    seconds: list[list[float]] = [[] for _ in worlds]
    for _ in range(_ROUNDS):
        for world, listed in zip(worlds, seconds, strict=True):
            started = time.perf_counter()
            for _ in range(_EXCHANGES):
                world.all_to_all(incoming, outgoing, counts, counts).wait()
            listed.append((time.perf_counter() - started) / _EXCHANGES)
    return seconds


if __name__ == "__main__":
    print(json.dumps(_seconds(int(sys.argv[2]), sys.argv[1])))
