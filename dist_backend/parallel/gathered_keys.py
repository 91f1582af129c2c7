"""Attention in which the queries stay put, and every worker gathers all the keys and values.

That is one kernel call for each batch of heads, with nothing to merge and nothing to send back. On more than two
workers it sends less than Ulysses only where many queries share a key's head.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.kernels import Kernel
from .group import Group
from .ulysses import PendingTensor, SentEarly, half_sent


@dataclass(frozen=True)
class GatheredKeys:
    """Tensors are `[batch, tokens, heads, dim]`. `counts` are each rank's keys, and `batches` are of their heads."""

    group: Group
    batches: Sequence[range]
    counts: Sequence[int]

    def send_early(self, tensor: Tensor) -> Iterator[PendingTensor]:
        with self.group.counted_once():
            return half_sent(self._send(tensor), len(self.batches))

    def run(self, q: Tensor, k: Tensor, v: Tensor, sent: SentEarly, kernel: Kernel) -> Tensor:
        with self.group.counted_once():
            arriving = deque(zip(sent.get("k") or self._send(k), sent.get("v") or self._send(v), strict=True))
        queries = q.split([len(heads) * q.shape[2] // k.shape[2] for heads in self.batches], dim=2)
        results = [kernel(each, *[arrive() for arrive in arriving.popleft()])[0] for each in queries]
        return results[0] if len(results) == 1 else torch.cat(results, dim=2)

    def _send(self, tensor: Tensor) -> Iterator[PendingTensor]:
        return (self._gather(tensor[:, :, heads.start : heads.stop]) for heads in self.batches)

    def _gather(self, part: Tensor) -> PendingTensor:
        """The tokens come first on the wire, so what arrives from all the ranks is already one tensor."""
        (batch, _, heads, dim), size = part.shape, self.group.size
        flat = part.transpose(0, 1).expand(size, -1, -1, -1, -1).reshape(-1)
        receive = [count * batch * heads * dim for count in self.counts]
        transfer = self.group.exchange(flat, [part.numel()] * size, receive)
        return lambda: transfer.wait().view(-1, batch, heads, dim).transpose(0, 1)
