"""Under the exchange `hidden`, a worker's own heads of all the tokens: projecting them, and returning their results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..parallel.ring import pass_on
from ..utils.shares import head_batches, shares
from .partition import Partition
from .swap import Swap

# Takes a layer and its input.
CallLayer = Callable[[Any, Tensor], Tensor]


def project_own_heads(call: CallLayer, outputs: Partition, swap: Swap, layer: Any, local: Tensor) -> Tensor:
    """This worker's share of the layer's `outputs`. Its own tokens are computed while the other's arrive."""
    (dim, tokens), project = swap.tokens, _SomeOutputs(functools.partial(call, layer), outputs)
    own = project(local)
    out = own.new_empty([len(tokens.owners) if at == dim else size for at, size in enumerate(own.shape)])
    tokens.paste([own], dim, out, tokens.axis.group.rank)
    del own
    for number, piece in enumerate(swap.pieces):
        piece.paste([project(swap.piece(number))], dim, out, piece.axis.group.rank)
    return out


def is_plain_product(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether torch's own kernel would multiply. A subclass that only guards a weight does not change that."""
    kinds = (type(each) for each in args if each is not None)
    return (
        func is F.linear and not kwargs and all(each.__torch_dispatch__ is Tensor.__torch_dispatch__ for each in kinds)
    )


class ProductWatch(TorchFunctionMode):
    """Shows whether a layer can compute some of its outputs alone. A quantised kernel cannot."""

    is_plain = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_plain |= is_plain_product(func, args, kwargs)
        return func(*args, **kwargs or {})


class _SomeOutputs(TorchFunctionMode):
    """The host's layer still casts its weight and adds its LoRAs. Only the product is cut."""

    def __init__(self, layer: Callable[[Tensor], Tensor], outputs: Partition) -> None:
        super().__init__()
        self._layer, self._outputs = layer, outputs
        # The input, the weight and bias, and the result of the product, unless the layer has gone on to use that.
        self._product: tuple[Tensor, Any, Tensor] | None = None
        # Known once the layer has shown that it is one product and no more. It then need not cast them again.
        self._weights: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        # A layer may shape a result of more dims by its whole weight.
        flat = x.reshape(-1, x.shape[-1])
        if self._weights:
            return self._multiply(flat, *self._weights).unflatten(0, x.shape[:-1])
        with self:
            out = self._layer(flat)
        given, weights, result = self._product or (None, None, None)
        self._weights, self._product = weights if given is flat and result is out else None, None
        # Another kernel computes them all.
        out = self._outputs.cut(out, 1) if out.shape[1] == len(self._outputs.owners) else out
        return out.unflatten(0, x.shape[:-1])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_plain_product(func, args, kwargs) and len(args[1]) == len(self._outputs.owners):
            self._product = args[0], args[1:], self._multiply(*args)
            return self._product[2]
        if self._product and any(each is self._product[2] for each in args):
            self._product = None
        return func(*args, **kwargs or {})

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = [slice(start, start + length) for start, length in self._outputs.own_runs]
        with torch._C.DisableTorchFunctionSubclass():
            parts = [F.linear(x, weight[each], bias if bias is None else bias[each]) for each in rows]
        return torch.cat(parts, 1) if parts[1:] else parts[0]


def attend_and_return(
    attend: Callable[..., Tensor], heads: Partition, tokens: Partition, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """All the heads' results for this worker's tokens. Each batch of heads travels while the next is attended to.

    The tensors are `[batch, heads, tokens, dim]`, and `heads` says who has those of the keys.
    """
    group, sharing = tokens.axis.group, q.shape[1] // k.shape[1]
    rank, count = group.rank, head_batches(q.shape[2], min(heads.counts), q.is_cuda)
    own, theirs = (shares(heads.counts[each], count) for each in (rank, 1 - rank))
    batches = zip(q.split([each * sharing for each in own], 1), k.split(own, 1), v.split(own, 1), theirs, strict=True)
    kept, arriving = [], []
    for *inputs, expected in batches:
        out = attend(*inputs, None).transpose(1, 2)
        arriving.append(pass_on(group, tokens.cut(out, 1, 1 - rank), tokens.count, expected * sharing))
        kept.append(tokens.cut(out, 1))
    arrived = [arrive() for arrive in arriving]
    return torch.cat(arrived + kept if rank else kept + arrived, 2).transpose(1, 2)
