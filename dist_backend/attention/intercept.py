"""Catches every `scaled_dot_product_attention` that a model makes, in one place.

`Intercept` replaces that function while the model runs. A `TorchFunctionMode` would also catch it, but would take every
other operation of the model through Python too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

# (q, k, v, bias) -> output, with the shapes of `kernels`.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
_TORCH_SDPA = F.scaled_dot_product_attention


class Intercept:
    def __init__(self, handler: Attend) -> None:
        self.handler = handler

    def __enter__(self) -> None:
        self._replaced, F.scaled_dot_product_attention = F.scaled_dot_product_attention, self  # type: ignore[assignment]

    def __exit__(self, *exception: object) -> None:
        F.scaled_dot_product_attention = self._replaced

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if dropout_p or is_causal or scale is not None:
            raise NotImplementedError("Attention with dropout, causality or a scale is not supported.")
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            raise NotImplementedError("A family must pass attention masks as an additive bias.")
        q, k, v = (each.transpose(1, 2) for each in (query, key, value))
        return self.handler(q, k, v, attn_mask).transpose(1, 2)


@contextmanager
def suspended() -> Iterator[None]:
    standing, F.scaled_dot_product_attention = F.scaled_dot_product_attention, _TORCH_SDPA
    try:
        yield
    finally:
        F.scaled_dot_product_attention = standing
