"""Checking other packs' code against stock: the first time that it is met inside a model, a call is made both ways.

No copy of arbitrary Python can be complete, so this is how a worker's is known to be good enough.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ....dist_backend.errors import UnsupportedError
from ...native.calls import Call
from ...native.client import PackCode

DISAGREES = "a patch that gave another result on the workers than in stock ComfyUI"
# Relative root mean squares. Below the first, two results agree, and above the second they never do.
_LEAST_ALLOWED, _MOST_ALLOWED = 2e-5, 0.1
# Between the two, the bound is this many times what the last bit of the latent does to the result.
_TIMES_THE_ROUNDING = 4


class UnverifiedError(Exception):
    def __init__(self, code: PackCode) -> None:
        self.code = code


class Verdicts:
    def __init__(self) -> None:
        self._agreed: list[PackCode] = []
        self._disagreed: list[PackCode] = []
        self._waived: list[tuple[PackCode, int]] = []

    def admit(self, model: type, activation_bytes: int, code: PackCode) -> None:
        """Raise unless this code is known to give stock's result in that class of model."""
        if not code:
            return
        if self.has_disagreed(code := code | {model}):
            raise UnsupportedError(DISAGREES, [DISAGREES])
        is_waived = any(code <= each and activation_bytes >= least for each, least in self._waived)
        if not is_waived and not any(code <= each for each in self._agreed):
            raise UnverifiedError(code)

    def has_disagreed(self, code: PackCode) -> bool:
        return any(each <= code for each in self._disagreed)

    def waive(self, code: PackCode, activation_bytes: int) -> None:
        """Stock has no room for a call of this size. A smaller one will be checked."""
        self._waived.append((code, activation_bytes))

    def record(self, code: PackCode, agrees: bool) -> None:
        (self._agreed if agrees else self._disagreed).append(code)


VERDICTS = Verdicts()


def with_other_last_bits(call: Call) -> Call:
    """The call with its latent moved by one rounding, which shows how far apart two correct results may be."""
    generator = torch.Generator().manual_seed(0)

    def moved(latent: Tensor) -> Tensor:
        if not latent.is_floating_point():
            return latent
        step = max(torch.finfo(each).eps for each in (latent.dtype, call.autocast) if each)
        signs = torch.randint(2, latent.shape, generator=generator, dtype=torch.int8).to(latent.device) * 2 - 1
        return latent + latent * signs * step

    change = functools.partial(tree_map_only, Tensor, moved)
    if call.args:
        return call._replace(args=(change(call.args[0]), *call.args[1:]))
    return call._replace(kwargs=tuple((name, change(each) if name == "x" else each) for name, each in call.kwargs))


def agree(stock: Any, ours: Any, ours_with_other_last_bits: Any) -> bool:
    rounding = _distance(ours_with_other_last_bits, ours)
    return _distance(ours, stock) <= min(max(_LEAST_ALLOWED, _TIMES_THE_ROUNDING * rounding), _MOST_ALLOWED)


def _distance(result: Any, reference: Any) -> float:
    """The largest over their tensors."""
    results, references = (
        [each for each in tree_leaves(tree) if torch.is_tensor(each)] for tree in (result, reference)
    )
    if [(each.shape, each.dtype) for each in results] != [(each.shape, each.dtype) for each in references]:
        return float("inf")
    found = [0.0]
    for one, other in zip(results, references, strict=True):
        one, other = (each.cpu().double().nan_to_num(1e100, 1e100, -1e100) for each in (one, other))
        found.append(float((one - other).norm() / other.norm().clamp_min(1e-30)))
    return max(found)
