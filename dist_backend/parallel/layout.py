"""Which batch rows and tokens of one call each worker has: cutting the inputs, and joining the outputs."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..families.record import Tokens
from ..limits import MAX_TOKENS
from .mesh import Axes
from .shares import shares, take


def batch_size(inputs: Mapping[str, Any]) -> int:
    return max(len(value.tensor) for value in inputs.values() if isinstance(value, Tokens))


def stream_lengths(inputs: Mapping[str, Any]) -> dict[str, int]:
    sizes: dict[str, set[int]] = {}
    for value in inputs.values():
        if isinstance(value, Tokens):
            sizes.setdefault(value.stream, set()).add(value.tensor.shape[value.dim])
    for stream, found in sizes.items():
        if 0 in found or len(found - {1}) > 1:
            raise InputError(
                f"The inputs give the {stream} {' and '.join(map(str, sorted(found)))} tokens. "
                "Check that the latent, its mask and the conditioning are not empty and were made for one size."
            )
    lengths = {stream: max(found) for stream, found in sizes.items()}
    if sum(lengths.values()) > MAX_TOKENS:
        raise InputError(
            f"This size makes {sum(lengths.values()):,} tokens, and the limit is {MAX_TOKENS:,}. "
            "Lower the resolution or the length."
        )
    return lengths


class Layout:
    """A stream with fewer tokens than workers leaves some with none, and diffusers' layers fail on empty tensors.

    Such a worker carries a copy of the stream's first token as a stand-in. Attention leaves the stand-in out
    and `join` drops it, so it touches no result.
    """

    def __init__(self, axes: Axes, batch: int, lengths: Mapping[str, int], split: Collection[str]) -> None:
        self.axes = axes
        self.lengths = lengths
        self._batch = batch
        self._rows = shares(batch, axes.rows.size)
        self._counts = {name: shares(length, axes.sequence_size) for name, length in lengths.items() if name in split}

    def is_split(self, streams: tuple[str, ...]) -> bool:
        return self.axes.sequence_size > 1 and streams[0] in self._counts

    def counts(self, streams: tuple[str, ...]) -> list[int]:
        """Each sequence rank's real tokens in these split streams together."""
        return [sum(counts) for counts in zip(*(self._counts[stream] for stream in streams), strict=True)]

    def real_tokens(self, streams: tuple[str, ...]) -> list[bool] | None:
        """Which of this worker's tokens are real, or None if all are."""
        counts = [self._counts[stream][self.axes.sequence_rank] for stream in streams]
        return None if all(counts) else [count > 0 for count in counts for _ in range(max(count, 1))]

    def cut(self, value: Any) -> Any:
        """This worker's part of one packed input."""
        tensor = value.tensor if isinstance(value, Tokens) else value
        if not isinstance(tensor, Tensor):
            return value
        if len(tensor) == self._batch:
            tensor = take(tensor, 0, self._rows, self.axes.rows.rank)
        if isinstance(value, Tokens) and value.stream in self._counts and tensor.shape[value.dim] > 1:
            counts, rank = self._counts[value.stream], self.axes.sequence_rank
            tensor = take(tensor, value.dim, counts, rank) if counts[rank] else tensor.narrow(value.dim, 0, 1)
        return tensor

    def join(self, local: Tensor, stream: str) -> Tensor | None:
        """The whole `[batch, tokens, channels]` output on rank 0, and None elsewhere."""
        world, parts = self.axes.world, self.axes.sequence_size
        if world.size == 1:
            return local
        counts = self._counts.get(stream) or [self.lengths[stream], *[0] * (parts - 1)]
        shapes = [(rows, count, local.shape[2]) for rows in self._rows for count in counts]
        sizes = [rows * count * channels for rows, count, channels in shapes]
        real = local[:, : counts[self.axes.sequence_rank]].reshape(-1)
        flat = world.exchange(real, world.only(0, len(real)), sizes if world.rank == 0 else [0] * world.size).wait()
        if world.rank != 0:
            return None
        pieces = [piece.view(shape) for piece, shape in zip(flat.split(sizes), shapes, strict=True)]
        return torch.cat([torch.cat(pieces[at : at + parts], dim=1) for at in range(0, len(pieces), parts)])
