"""The rules for operations that mix a picture's neighbouring rows. A worker fetches only those at its band's edges."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.shares import end_to_end
from .dispatcher import DISPATCHER, Role, one_step
from .partition import Level, Partition, Sharding, exchange_parts
from .rules import META_KERNELS, Call, Strategy, along_others, aten, rule, whole

# Copying a band of up to this many times a layer's weights costs less than reading those weights again.
_SMALL = 4
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

# ComfyUI calls it directly under some releases of torch.
META_KERNELS[aten.cudnn_convolution.default] = lambda x, weight, padding, stride, dilation, groups, *others: (
    aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)
)


def _bands(call: Call, dims: int) -> Sharding | None:
    """The first input's sharding, if it is along one of the last `dims`, with one run for each worker in turn."""
    found = call.sharding(call.first)
    if not found or found.dim < call.first.ndim - dims or call.axis.level is not Level.TOKENS:
        return None
    return found if (np.diff(found.partition.owners) >= 0).all() else None


def _by_bands(call: Call, found: Sharding, owners: np.ndarray, compute: Callable[..., Tensor | None]) -> Strategy:
    """`compute` takes the local tensors, and gives None if this worker has no row of the result."""
    made = Sharding(found.dim, Partition.of(call.axis, owners))
    layout = _layout(call.result)
    shape, dtype = made.local_shape(call.result.shape), call.result.dtype

    def run(x: Tensor, *others: Tensor) -> Tensor:
        out = compute(x := whole(x), *others)
        return x.new_empty(shape, dtype=dtype) if out is None else out.contiguous(memory_format=layout)

    return Strategy({id(call.first): found}, [made], run=run)


def _layout(tensor: Tensor) -> torch.memory_format:
    layout = _CHANNELS_LAST.get(tensor.ndim)
    is_last = layout and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout)
    return layout if layout and is_last else torch.contiguous_format


def _common(one: range, other: range) -> range:
    start = min(max(one.start, other.start), one.stop)
    return range(start, max(start, min(one.stop, other.stop)))


def _fetch_rows(x: Tensor, found: Sharding, wanted: Sequence[range]) -> list[Tensor]:
    """From each worker, its rows among those that this one wants. `wanted` has every worker's."""
    group, spans = found.partition.axis.group, end_to_end(found.partition.counts)
    own, ranks = spans[group.rank], range(group.size)

    def rows(span: range) -> Tensor:
        return x.narrow(found.dim, span.start - own.start, len(span))

    kept = rows(_common(own, wanted[group.rank]))
    if not any(_common(spans[one], wanted[other]) for one in ranks for other in ranks if one != other):
        return [kept]
    outgoing = [rows(_common(own, wanted[rank] if rank != group.rank else range(0))) for rank in ranks]
    counts = [len(_common(spans[rank], wanted[group.rank])) * (rank != group.rank) for rank in ranks]
    shapes = [[*x.shape[: found.dim], count, *x.shape[found.dim + 1 :]] for count in counts]
    parts = one_step(Role.EXCHANGE, exchange_parts, group, outgoing, shapes, DISPATCHER.device)
    return [*parts[: group.rank], kept, *parts[group.rank + 1 :]]


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    parts = [each for each in parts if each.shape[dim]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    layout = _layout(max(parts, key=Tensor.numel))
    return torch.cat([each.contiguous(memory_format=layout) for each in parts], dim)


def _zeros(like: Tensor, dim: int, count: int) -> Tensor:
    return like.new_zeros([*like.shape[:dim], count, *like.shape[dim + 1 :]])


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


@rule("convolution cudnn_convolution")
def _convolution(call: Call) -> Strategy | None:
    first, weight = call.first, call["weight"]
    dims = weight.ndim - 2
    if not (found := _bands(call, dims)) or call.arguments.get("transposed") or call.sharding(weight):
        return along_others(call, range(1, first.ndim))
    dim, at, rank = found.dim, found.dim - first.ndim + dims, call.axis.group.rank
    padding, stride = _each(call["padding"], dims), _each(call["stride"], dims)[at]
    reach, pad, length = _each(call["dilation"], dims)[at] * (weight.shape[2 + at] - 1), padding[at], first.shape[dim]
    # An output row goes to the worker with the row at its window's centre.
    centres = np.arange(call.result.shape[dim]) * stride - pad + reach // 2
    owners = found.partition.owners[centres.clip(0, length - 1)]
    made = end_to_end(np.bincount(owners, minlength=call.axis.group.size).tolist())
    wanted = [range(each[0] * stride - pad, each[-1] * stride - pad + reach + 1) if each else range(0) for each in made]
    outside = (
        max(0, min(0, wanted[rank].stop) - wanted[rank].start),
        len(range(max(length, wanted[rank].start), wanted[rank].stop)),
    )
    is_large = first.numel() * found.partition.count >= _SMALL * weight.numel() * length
    keeps_its_band = is_large and stride == 1 and 0 < 2 * pad == reach <= found.partition.count
    call.result = call.result.contiguous(memory_format=_layout(first))
    op, names = call.op, [each.name for each in call.op._schema.arguments]
    settings = {name: each for name, each in call.arguments.items() if not isinstance(each, Tensor)}

    def compute(x: Tensor, *weights: Tensor) -> Tensor | None:
        def convolve(x: Tensor, rows: int) -> Tensor:
            given = dict(zip(names, (x, *weights), strict=False)) | settings
            return op(*map((given | {"padding": [*padding[:at], rows, *padding[at + 1 :]]}).get, names))

        parts = _fetch_rows(x, found, wanted)
        if not made[rank]:
            return None
        if not reach and not pad:
            return convolve(_joined(parts, dim), 0)
        if not keeps_its_band:
            return convolve(_joined([_zeros(x, dim, outside[0]), *parts, _zeros(x, dim, outside[1])], dim), 0)
        # A large band is not copied. It is convolved alone, and its edge rows are done again.
        out, count = convolve(x, pad), x.shape[dim]
        if any(each.shape[dim] for each in parts[:rank] if parts[1:]):
            strip = _joined([_zeros(x, dim, outside[0]), *parts[:rank], x.narrow(dim, 0, reach)], dim)
            out.narrow(dim, 0, pad).copy_(convolve(strip, 0))
        if any(each.shape[dim] for each in parts[rank + 1 :]):
            strip = _joined([x.narrow(dim, count - reach, reach), *parts[rank + 1 :], _zeros(x, dim, outside[1])], dim)
            out.narrow(dim, count - pad, pad).copy_(convolve(strip, 0))
        return out

    return _by_bands(call, found, owners, compute)


@rule("pad constant_pad_nd")
def _pad(call: Call) -> Strategy | None:
    sizes, mode, value = list(call["pad"]), call.arguments.get("mode", "constant"), call["value"]
    found = call.sharding(call.first)
    at = 2 * (call.first.ndim - 1 - found.dim) if found else len(sizes)
    before, after = (*sizes[at : at + 2], 0, 0)[:2]
    if not (found := _bands(call, len(sizes) // 2)):
        return (
            None
            if before or after or not all(call.shardings[id(call.first)].partition.counts)
            else along_others(call, [])
        )
    held, rank = found.partition.owners, call.axis.group.rank
    # The first and the last band must hold all the rows that the padding repeats.
    needed = {"constant": (0, 0), "replicate": (0, 0), "reflect": (before, after)}.get(mode, (math.inf,) * 2)
    if min(before, after) < 0 or any(
        size and found.partition.counts[held[end]] <= least
        for size, least, end in zip((before, after), needed, (0, -1), strict=True)
    ):
        return None
    sizes[at : at + 2] = before * int(rank == held[0]), after * int(rank == held[-1])
    owners = np.pad(held, (before, after), "edge")
    return _by_bands(call, found, owners, lambda x: F.pad(x, sizes, mode, value) if x.shape[found.dim] else None)


@rule(" ".join(f"upsample_nearest{dims}d _upsample_nearest_exact{dims}d" for dims in (2, 3)))
def _nearest(call: Call) -> Strategy | None:
    dims = call.first.ndim - 2
    if not (found := _bands(call, dims)):
        return along_others(call, range(1, call.first.ndim))
    at, op, sizes = found.dim - 2, call.op.overloadpacket.default, list(call.result.shape[2:])
    scales: Any = call.arguments.get("scale_factors") or [
        call.arguments.get(f"scales_{each}") for each in "dhw"[-dims:]
    ]
    factor, rest = divmod(sizes[at], call.first.shape[found.dim])
    # Only a power of two finds the same source rows whatever the band's offset.
    if rest or factor.bit_count() != 1 or scales[at] not in (None, factor):
        return None
    sizes[at] = found.partition.count * factor
    owners = np.repeat(found.partition.owners, factor)
    return _by_bands(call, found, owners, lambda x: op(x, sizes, *scales) if sizes[at] else None)


@rule("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(call: Call) -> Strategy | None:
    if not (found := _bands(call, 2)):
        return along_others(call, range(-3, 0))
    held, op = found.partition.owners, call.op
    if factor := call.arguments.get("upscale_factor"):
        owners = np.repeat(held, factor)
    elif not np.array_equal(np.repeat(owners := held[:: (factor := call["downscale_factor"])], factor), held):
        return None
    return _by_bands(call, found, owners, lambda x: op(x, factor) if x.numel() else None)


@rule("avg_pool1d avg_pool2d avg_pool3d")
def _pool(call: Call) -> Strategy | None:
    found = call.shardings[id(call.first)]
    if not all(found.partition.counts):
        return None
    return along_others(call, range(-int(call.op.overloadpacket.__name__[-2]), 0))


@rule("group_norm")
def _group_norm(call: Call) -> Strategy | None:
    first, groups, eps, group = call.first, call["num_groups"], call["eps"], call.axis.group
    found, names = call.sharding(first), [name for name in ("weight", "bias") if call[name] is not None]
    if not found or found.dim < 2 or call.axis.level is not Level.TOKENS or first.dtype == torch.float64:
        return along_others(call, range(1, first.ndim))
    (batch, channels), count = first.shape[:2], first[0].numel() // groups

    def compute(x: Tensor, *given: Tensor) -> Tensor | None:
        # Row by row in fp32, and from there on in fp64, so that the variance survives the subtraction.
        rows = x.sum(-1, dtype=torch.float32), torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).square_()
        sums = torch.stack([each.double().reshape(batch, channels, each[0, 0].numel()).sum(-1) for each in rows])
        totals = one_step(Role.EXCHANGE, group.all_gather, sums.view(2, batch * groups, -1).sum(-1)).sum(0)
        if not x.numel():
            return None
        mean, squares = (totals / count).repeat_interleave(channels // groups, dim=1)
        affine: Any = {name: each.float().repeat(batch) for name, each in zip(names, given, strict=True)}
        variance, flat = (squares - mean**2).clamp_(min=0).float(), x.flatten(0, 1)[None] if batch > 1 else x
        return F.batch_norm(flat, mean.float(), variance, **affine, eps=eps).reshape(x.shape)

    return _by_bands(call, found, found.partition.owners, compute)


@rule("upsample_bilinear2d upsample_bicubic2d adaptive_avg_pool2d _adaptive_avg_pool2d reflection_pad2d")
def _by_picture(call: Call) -> Strategy | None:
    found = call.shardings[id(call.first)]
    return along_others(call, range(1, call.first.ndim)) if all(found.partition.counts) else None
