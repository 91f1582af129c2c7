"""A small exchange between two processes on the CPU, through shared memory and through gloo."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..transport.connect import Endpoint
from .figures import Figure, figure

_TRANSPORTS = ("shared_memory", "gloo")
_ELEMENTS = 1024
_ROUNDS = 10
_EXCHANGES = 100


def small_exchange(folder: Path) -> Figure:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, context) as processes:
        ranks = processes.map(_seconds, (0, 1), context.Pipe(), [str(folder / "rendezvous")] * 2)
        shared, gloo = next(ranks)
    ratio = statistics.median(ours / theirs for ours, theirs in zip(shared, gloo, strict=True))
    detail = " against ".join(f"{1e6 * statistics.median(each):,.0f} us" for each in (shared, gloo))
    return figure("an all-to-all of 4 kB each way: shared memory's time / gloo's", ratio, 0.333, detail)


def _seconds(rank: int, peer: Any, file: str) -> list[list[float]]:
    """By transport, the mean time of an exchange in each round."""
    worlds = []
    for name in _TRANSPORTS:
        endpoint = Endpoint(name, rank, ("cpu", "cpu"), False, file)
        peer.send(endpoint.address)
        transport = endpoint.connect([endpoint.address, peer.recv()][:: -1 if rank else 1])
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
