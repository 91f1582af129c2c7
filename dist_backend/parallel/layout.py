"""Which batch rows and tokens of one call each worker has: cutting the inputs, and joining the outputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..errors import InputError
from ..models.families.record import Tokens
from ..utils.limits import require_few_tokens
from ..utils.shares import end_to_end, scatter, select, spans
from .mesh import ParallelGroups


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
    require_few_tokens(sum(lengths.values()))
    return lengths


class Layout:
    """Each split stream is cut into PipeFusion's chunks, and each chunk among the sequence ranks.

    That can leave a worker no token of a stream, and diffusers' layers fail on empty tensors. Such a worker carries
    a copy of the stream's first token as a placeholder. Attention leaves it out and `join` drops it.
    """

    def __init__(
        self,
        groups: ParallelGroups,
        batch: int,
        lengths: Mapping[str, int],
        split: Collection[str],
        chunks: int = 1,
        chunk: int | None = None,
        speeds: Sequence[float] = (),
    ) -> None:
        """Covers one `chunk`, or all if None. The sequence ranks' shares are even, or follow their `speeds`."""
        self.groups, self.lengths, self.chunk, self.chunks = groups, lengths, chunk, chunks
        self.speeds, self._batch = list(speeds or [1.0] * groups.sequence_size), batch
        self._real: dict[tuple[str, ...], list[range] | None] = {}
        self._rows = spans(range(batch), groups.rows.size)
        self._pieces = {
            name: [spans(each, self.speeds) for each in spans(range(length), chunks)]
            for name, length in lengths.items()
            if name in split
        }

    def is_split(self, streams: tuple[str, ...]) -> bool:
        return self.groups.sequence_size * self.chunks > 1 and streams[0] in self._pieces

    def counts(self, streams: tuple[str, ...], all_chunks: bool = False) -> list[int]:
        """Each sequence rank's real tokens in these split streams together."""
        return [sum(self._span_sizes(streams, [rank], all_chunks)) for rank in range(self.groups.sequence_size)]

    def positions(self, streams: tuple[str, ...], ranks: range) -> list[range]:
        """Where this chunk's tokens are among all the tokens that those sequence ranks have, laid end to end."""
        return end_to_end(self._span_sizes(streams, ranks, all_chunks=True))[self.chunk :: self.chunks]

    def real_tokens(self, streams: tuple[str, ...]) -> list[range] | None:
        """Where this worker's real tokens are, or None if it has no placeholder."""
        if streams not in self._real:
            counts = [sum(map(len, self._spans(stream, self.groups.sequence_rank))) for stream in streams]
            held = zip(end_to_end([max(count, 1) for count in counts]), counts, strict=True)
            self._real[streams] = None if all(counts) else [span[:count] for span, count in held]
        return self._real[streams]

    def without_placeholders(self, tensor: Tensor, streams: tuple[str, ...]) -> Tensor:
        real = self.real_tokens(streams)
        return tensor if real is None else select(tensor, 1, real)

    def in_order(self, streams: tuple[str, ...]) -> list[range]:
        """The spans to select, from every sequence rank's tokens laid end to end, to restore the original order."""
        positions = end_to_end(self._span_sizes(streams, range(self.groups.sequence_size)))
        return [span for at in range(len(streams)) for span in positions[at :: len(streams)]]

    def _span_sizes(self, streams: tuple[str, ...], ranks: Sequence[int], all_chunks: bool = False) -> list[int]:
        return [len(span) for rank in ranks for stream in streams for span in self._spans(stream, rank, all_chunks)]

    def cut(self, value: Any) -> Any:
        """This worker's part of one of the model's inputs."""
        tensor = value.tensor if isinstance(value, Tokens) else value
        if not isinstance(tensor, Tensor):
            return value
        if self.groups.rows.size > 1 and len(tensor) == self._batch:
            tensor = select(tensor, 0, [self._rows[self.groups.rows.rank]])
        if isinstance(value, Tokens) and self.is_split((value.stream,)) and tensor.shape[value.dim] > 1:
            real = [span for span in self._spans(value.stream, self.groups.sequence_rank) if span]
            tensor = select(tensor, value.dim, real or [range(1)])
        return tensor

    def join(self, local: Tensor, stream: str, whole: Tensor | None = None, everywhere: bool = False) -> Tensor | None:
        """The `[batch, tokens, channels]` output, on the job's first worker or on all. A chunk goes into `whole`."""
        job, channels = self.groups.job, local.shape[2]
        if job.size == 1 and self.chunk is None:
            return local
        held = [(rows, self._spans(stream, rank)) for rows in self._rows for rank in range(self.groups.sequence_size)]
        sizes = [len(rows) * sum(map(len, tokens)) * channels for rows, tokens in held]
        real = local[:, : sum(map(len, held[job.rank][1]))].reshape(-1)
        if everywhere:
            flat = job.exchange(real.repeat(job.size), [len(real)] * job.size, sizes).wait()
        else:
            flat = job.exchange(real, job.only(0, len(real)), [0] * job.size if job.rank else sizes).wait()
            if job.rank:
                return None
        whole = local.new_zeros(self._batch, self.lengths[stream], channels) if whole is None else whole
        for piece, (rows, tokens) in zip(flat.split(sizes), held, strict=True):
            scatter(whole[rows.start : rows.stop], 1, tokens, piece.view(len(rows), sum(map(len, tokens)), channels))
        return whole

    def _spans(self, stream: str, rank: int, all_chunks: bool = False) -> list[range]:
        if stream not in self._pieces:
            return [range(0 if rank else self.lengths[stream])]
        pieces = self._pieces[stream]
        return [each[rank] for each in (pieces if all_chunks or self.chunk is None else [pieces[self.chunk]])]
