"""The dtypes and the quantised kernels that ComfyUI would choose for a file."""

import inspect
import sys
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch
from comfy.cli_args import PerformanceFeature, args

from ....dist_backend.weights.header import FP8, Header
from ....dist_backend.weights.quantisation import INTEGER_FORMATS, PLAIN_FP8
from ...native.stock_layer import StockLayer, layers_of
from ..compat import refusal

COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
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


def set_dtypes(
    model_config: Any, header: Header, meta_weights: dict[str, torch.Tensor], weight_dtype: str
) -> torch.dtype:
    """Tell ComfyUI's config its dtypes, and return the one for storing the weights."""
    allowed = list(model_config.supported_inference_dtypes)
    storage = WEIGHT_DTYPES[weight_dtype] or management.unet_dtype(
        model_params=comfy.utils.calculate_parameters(meta_weights),
        supported_dtypes=allowed,
        weight_dtype=None if header.is_quantised else comfy.utils.weight_dtype(meta_weights),
    )
    if storage not in (*COMPUTE_DTYPES, *FP8):
        raise refusal([f"weights in {storage}, which one of ComfyUI's --*-unet flags asks for,"])
    device = management.get_torch_device()
    cast = management.unet_manual_cast(None if header.is_quantised else storage, device, allowed)
    # Some configs choose their dtype by the device. ComfyUI 0.27 does not take one.
    takes_device = len(inspect.signature(model_config.set_inference_dtype).parameters) > 2
    model_config.set_inference_dtype(storage, cast, **{"device": device} if takes_device else {})
    return storage


def stored_dtypes(model: torch.nn.Module, is_dynamic: bool) -> dict[str, torch.dtype]:
    """The dtype in which stock keeps each of the layers' weights."""
    layers = (StockLayer(name, each, {}, is_dynamic) for name, each in layers_of(model))
    return {f"{layer.name}.{key}": layer.dtype(key) for layer in layers for key in layer.weights}


def fast_formats(header: Header, weight_dtype: str) -> tuple[str, ...]:
    device = management.get_torch_device()
    has_fp8 = management.supports_fp8_compute(device)
    if header.is_quantised:
        native = {
            "float8_e4m3fn": has_fp8,
            "mxfp8": management.supports_mxfp8_compute(device),
            "nvfp4": management.supports_nvfp4_compute(device),
        }
        present = {weight.format for weight in header.entries.values()}
        return tuple(name for name in (*INTEGER_FORMATS, *filter(native.get, native)) if name in present)
    asked = weight_dtype.endswith("_fast") or PerformanceFeature.Fp8MatrixMultiplication in args.fast
    return (PLAIN_FP8,) if has_fp8 and asked else ()


def uses_triton() -> bool:
    kitchen = sys.modules.get("comfy_kitchen")
    backend = kitchen.list_backends().get("triton", {}) if kitchen else {}
    return bool(backend.get("available") and not backend.get("disabled"))
