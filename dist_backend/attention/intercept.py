"""Catches every `scaled_dot_product_attention` that a model makes, in one place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# (q, k, v, bias) -> output, with the shapes of `kernels`.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Intercept(TorchFunctionMode):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            func = self._attention
        return func(*args, **(kwargs or {}))

    def _attention(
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
        return self.attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask).transpose(1, 2)
