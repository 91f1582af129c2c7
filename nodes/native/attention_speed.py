"""How much faster than torch's the quantising attention of a model is. The link matters more by that much."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dist_backend.protocol.messages import EngineTrace

# The probe grows through these numbers of tokens until it takes this long, as a fast GPU needs many to show its rate.
_TOKENS, _ENOUGH_SECONDS = (256, 2048, 8192), 0.002
_HEADS, _ROUNDS = 4, 3
_TIMES: dict[tuple[str, torch.dtype, int], float] = {}


class QuantisedAttention(NamedTuple):
    # It has the signature of ComfyUI's attention functions.
    function: Callable[..., Tensor]
    dtype: torch.dtype
    head_width: int


def with_speed_of(attention: QuantisedAttention | None, trace: EngineTrace, device: torch.device) -> EngineTrace:
    if attention is None:
        return trace
    function = getattr(attention.function, "func", attention.function)
    if (key := (function.__qualname__, attention.dtype, attention.head_width)) not in _TIMES:
        _TIMES[key] = _relative_time(attention, device)
    return replace(trace, shape=replace(trace.shape, attention_time=_TIMES[key]))


def _relative_time(attention: QuantisedAttention, device: torch.device) -> float:
    for tokens in _TOKENS:
        x = torch.randn(1, _HEADS, tokens, attention.head_width, generator=torch.Generator()).to(
            device, attention.dtype
        )
        if (exact := _seconds(functools.partial(F.scaled_dot_product_attention, x, x, x), device)) > _ENOUGH_SECONDS:
            break
    own = functools.partial(attention.function, x, x, x, _HEADS, skip_reshape=True, skip_output_reshape=True)
    return _seconds(own, device) / exact


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
