"""The loaders' `weight_dtype`."""

from typing import Any

import torch

WEIGHT_DTYPES = {
    "default": None,
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e4m3fn_fast": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def stock_options(weight_dtype: str) -> dict[str, Any]:
    """The `model_options` that the stock loader makes of this choice."""
    options: dict[str, Any] = {"fp8_optimizations": True} if weight_dtype.endswith("_fast") else {}
    return options | {"dtype": dtype} if (dtype := WEIGHT_DTYPES[weight_dtype]) else options
