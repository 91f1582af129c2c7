"""Running a convolutional model on one band of a picture's rows, with the result that the whole picture would give."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .group import Group

_ROWS = -2
# Copying a band of up to this many times a layer's weights costs less than reading those weights again.
_SMALL = 4


class Bands(TorchFunctionMode):
    """Intercepts the operations that mix rows, and exchanges what they need with the other bands' workers."""

    def __init__(self, group: Group, heights: Sequence[int]) -> None:
        """`heights` are each rank's number of rows. Only their ratios count, so any of the model's scales serves."""
        super().__init__()
        self._group, self._heights = group, heights
        self._has_above, self._has_below = group.rank > 0, group.rank < group.size - 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.conv2d, F.conv3d):
            return self._convolve(func, *args, **(kwargs or {}))
        own: Any = {F.pad: self._pad, F.group_norm: self._group_norm, F.scaled_dot_product_attention: self._attend}
        return own.get(func, func)(*args, **(kwargs or {}))

    def _borders(self, x: Tensor, above: int, below: int) -> Callable[[], list[Tensor]]:
        """Start fetching the rows just above and just below this band. Past the picture's edge they are zeros."""
        group, row = self._group, x.numel() // x.shape[_ROWS]
        send, receive, parts = [0] * group.size, [0] * group.size, [x.new_empty(0)]
        if self._has_above:
            send[group.rank - 1], receive[group.rank - 1] = below * row, above * row
            parts.append(x.narrow(_ROWS, 0, below).flatten())
        if self._has_below:
            send[group.rank + 1], receive[group.rank + 1] = above * row, below * row
            parts.append(x.narrow(_ROWS, x.shape[_ROWS] - above, above).flatten())
        transfer = group.exchange(torch.cat(parts), send, receive)

        def wait() -> list[Tensor]:
            flats = transfer.wait().split([above * row * self._has_above, below * row * self._has_below])
            shapes = [(*x.shape[:_ROWS], count, x.shape[-1]) for count in (above, below)]
            pairs = zip(flats, shapes, strict=True)
            return [flat.view(shape) if len(flat) else x.new_zeros(shape) for flat, shape in pairs]

        return wait

    def _convolve(
        self, conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *others: Any
    ) -> Tensor:
        if not padding[_ROWS]:
            return conv(x, weight, bias, stride, padding, *others)
        if (weight.shape[_ROWS], stride[_ROWS], padding[_ROWS]) != (3, 1, 1):
            raise NotImplementedError("A padded convolution must be three rows high, with a stride of one row.")
        borders, unpadded = self._borders(x, 1, 1), (*padding[:_ROWS], 0, padding[-1])
        if x.numel() < _SMALL * weight.numel():
            above, below = borders()
            return conv(torch.cat([above, x, below], _ROWS), weight, bias, stride, unpadded, *others)
        # A large band is not copied. It is convolved alone while the borders travel, and its edge rows are done again.
        out = conv(x, weight, bias, stride, padding, *others)
        above, below = borders()
        if self._has_above:
            strip = torch.cat([above, x[..., :2, :], below], _ROWS)[..., :3, :]
            out[..., :1, :] = conv(strip, weight, bias, stride, unpadded, *others)
        if self._has_below:
            strip = torch.cat([above, x[..., -2:, :], below], _ROWS)[..., -3:, :]
            out[..., -1:, :] = conv(strip, weight, bias, stride, unpadded, *others)
        return out

    def _pad(self, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
        above, below = (*pad, 0, 0)[2:4]
        if not (above or below):
            return F.pad(x, pad, mode, value)
        if mode != "constant" or value:
            raise NotImplementedError("Rows can be padded only with zeros.")
        top, bottom = self._borders(x, above, below)()
        out, others = F.pad(x, pad), (*pad[:2], 0, 0, *pad[4:])
        out.narrow(_ROWS, 0, above).copy_(F.pad(top, others))
        out.narrow(_ROWS, out.shape[_ROWS] - below, below).copy_(F.pad(bottom, others))
        return out

    def _group_norm(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        # Row by row in fp32, and from there on in fp64, so that the variance survives the subtraction.
        rows = x.sum(-1, dtype=torch.float32), torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).square_()
        sums = torch.stack([each.double().reshape(len(x) * groups, -1).sum(-1) for each in rows])
        count = x[0].numel() // groups * sum(self._heights) / self._heights[self._group.rank]
        mean, squares = (self._group.all_gather(sums).sum(0) / count).repeat_interleave(x.shape[1] // groups, dim=1)
        variance = (squares - mean**2).clamp_(min=0).float()
        weight, bias = (each.float().repeat(len(x)) for each in (weight, bias))
        return F.batch_norm(x.flatten(0, 1)[None], mean.float(), variance, weight, bias, eps=eps).view(x.shape)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Tensors are `[batch, heads, cells, dim]`."""
        both, group = torch.stack([k, v]).movedim(3, 0), self._group
        sizes = [both.numel() * height // self._heights[group.rank] for height in self._heights]
        flat = group.exchange(both.flatten().repeat(group.size), [both.numel()] * group.size, sizes).wait()
        return F.scaled_dot_product_attention(q, *flat.view(-1, *both.shape[1:]).movedim(0, 3))
