"""Threads that stand for workers, to run operations on sharded tensors."""

import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from comfyui_parallel_dit.dist_backend.parallel.group import Group
from comfyui_parallel_dit.dist_backend.parallel.stats import CommStats
from comfyui_parallel_dit.dist_backend.sharded_tensor.dispatcher import DISPATCHER
from comfyui_parallel_dit.dist_backend.sharded_tensor.partition import Axis, Level, Partition, Sharding
from comfyui_parallel_dit.dist_backend.sharded_tensor.rules import whole
from comfyui_parallel_dit.dist_backend.sharded_tensor.tensor import Memory, shard


class ThreadCommunicator:
    def __init__(self, boxes, members, own):
        self._boxes, self._members, self._own = boxes, members, own
        self.rank, self.size = members.index(own), len(members)

    def all_to_all(self, incoming, outgoing, receive, send):
        for other, part in zip(self._members, outgoing.split(list(send)), strict=True):
            self._boxes[self._own][other].put(part.clone())
        for other, part in zip(self._members, incoming.split(list(receive)), strict=True):
            part.copy_(self._boxes[other][self._own].get(timeout=20))
        return SimpleNamespace(wait=lambda: None)


def on_workers(function, tensor, dim, rows=1, sequence=3):
    """Each worker's result. The tensor is sharded along `dim` and, with several rows, along its batch too."""
    count = rows * sequence
    boxes = [[queue.SimpleQueue() for _ in range(count)] for _ in range(count)]

    @torch.inference_mode()
    def run(rank):
        def axis(members, level):
            return Axis(Group(ThreadCommunicator(boxes, list(members), rank), CommStats()), level)

        inner = axis(range(rank - rank % sequence, rank - rank % sequence + sequence), Level.TOKENS)
        sharded = shard(tensor.clone(), Sharding(dim, Partition.shared_out(inner, tensor.shape[dim])), Memory())
        if rows > 1:
            outer = axis(range(rank % sequence, count, sequence), Level.ROWS)
            sharded = shard(sharded, Sharding(0, Partition.shared_out(outer, len(tensor))), Memory())
        return whole(function(sharded))

    try:
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(run, range(count)))
    finally:
        DISPATCHER.runners.clear()


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).mul(0.7).sin().view(shape)
