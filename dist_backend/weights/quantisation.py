"""Computing with a quantised weight: comfy-kitchen for ComfyUI's formats, and diffusers' unpacking for GGUF."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from .formats import FORMATS
from .header import Weight

# The name under which a weight in plain fp8 may be listed as fast.
PLAIN_FP8 = "fp8"
_LAYOUTS = {
    PLAIN_FP8: "TensorCoreFP8Layout",
    "float8_e4m3fn": "TensorCoreFP8Layout",
    "float8_e5m2": "TensorCoreFP8Layout",
    "int8_tensorwise": "TensorWiseINT8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
    "convrot_w4a4": "TensorCoreConvRotW4A4Layout",
    "asym_w4a8_int8": "AsymW4A8Int8Layout",
}
# Their kernels round the input themselves, and run on any device.
INTEGER_FORMATS = ("int8_tensorwise", "convrot_w4a4", "asym_w4a8_int8")

# A weight's `data` and its scales, on the device.
Tensors = Mapping[str, Tensor]


@functools.cache
def kitchen() -> Any:
    import comfy_kitchen
    import comfy_kitchen.tensor

    # As in ComfyUI: its CUDA kernels are built for CUDA 13, and its Triton ones hang some cards.
    if int((torch.version.cuda or "0").partition(".")[0]) < 13:
        comfy_kitchen.registry.disable("cuda")
    comfy_kitchen.registry.disable("triton")
    return comfy_kitchen


def allow_triton() -> None:
    kitchen().registry.enable("triton")


def _layout(name: str) -> Any:
    try:
        return kitchen().tensor.get_layout_class(_LAYOUTS[name])
    except (ImportError, KeyError):
        raise InputError(
            f"{name} weights need a comfy-kitchen that has {_LAYOUTS[name]}. Update ComfyUI and its requirements."
        ) from None


class QuantMethod:
    """How one weight is unpacked and multiplied by. It holds no tensor: those may be sharded or offloaded."""

    def __init__(self, weight: Weight, dtype: torch.dtype, fast: Collection[str], device: torch.device) -> None:
        """`dtype` is that of the data. `fast` names the formats whose kernels may round the input too."""
        self._weight, self._format = weight, weight.format or PLAIN_FP8
        self.is_fast = self._format in fast and self._has_kernel(dtype, device)
        if self._format in FORMATS:
            _layout(self._format)

    def with_rows(self, count: int) -> "QuantMethod":
        cut = copy.copy(self)
        cut._weight = replace(self._weight, shape=(count, *self._weight.shape[1:]))
        return cut

    def _has_kernel(self, dtype: torch.dtype, device: torch.device) -> bool:
        if self._format == "gguf" or self._weight.options.get("full_precision_matrix_mult"):
            return False
        if self._format in INTEGER_FORMATS:
            return True
        if _LAYOUTS[self._format] == "TensorCoreFP8Layout":
            scale = self._weight.scales.get("weight_scale")
            one_scale = scale is None or scale.size == scale.dtype.itemsize
            # cuBLAS multiplies only e4m3, with one scale, and sides that are multiples of 16.
            if dtype != torch.float8_e4m3fn or not one_scale or any(side % 16 for side in self._weight.shape):
                return False
        # The parent chose for its own GPU, and this one may be older.
        return device.type == "cpu" or _layout(self._format).supports_fast_matmul()

    def unpack(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        """The dequantised weight, as a new tensor that the caller may change."""
        data, shape = tensors["data"], self._weight.shape
        if self._format == "gguf":
            return unpack_gguf(data, self._weight.options["type"], shape, dtype)
        if self._format == PLAIN_FP8:
            return data.to(dtype)
        if self._format.startswith("float8") and (data.ndim != 2 or tensors["weight_scale"].numel() > 1):
            return data.to(dtype).mul_(tensors["weight_scale"].to(dtype).view(-1, *[1] * (data.ndim - 1)))
        return self._wrap(tensors, dtype).dequantize()

    def multiply(self, x: Tensor, tensors: Tensors, bias: Tensor | None) -> Tensor:
        """`F.linear` in the format's own kernel."""
        weight, rows = self._wrap(tensors, x.dtype), x.reshape(-1, x.shape[-1]).contiguous()
        if self._format not in INTEGER_FORMATS:
            # With no scale in the file, ComfyUI leaves fp8 inputs unscaled.
            scale = tensors.get("input_scale", None if self._format in ("nvfp4", "mxfp8") else _one(x.device))
            rows = type(weight).from_float(rows, _LAYOUTS[self._format], scale=scale)
        # Outside inference mode, `F.linear` would be taken apart before comfy-kitchen saw it.
        out = weight.__torch_dispatch__(torch.ops.aten.linear.default, (), (rows, weight, bias))
        return out.unflatten(0, x.shape[:-1])

    def requantise(self, tensors: Tensors, values: Tensor, seed: int) -> dict[str, Tensor]:
        """The `data` and the scales of `values` in one of the integer formats, with the settings of `tensors`."""
        old = self._wrap(tensors, values.dtype)
        new = old.requantize_from_float(values, scale="recalculate", stochastic_rounding=seed).state_dict("weight")
        return {"data": new.pop("weight"), **new}

    def _wrap(self, tensors: Tensors, dtype: torch.dtype) -> Any:
        data, fields = tensors["data"], self._fields(tensors)
        if self._format in INTEGER_FORMATS:
            data = data.view(torch.int8)
        params = _layout(self._format).Params(**fields, orig_dtype=dtype, orig_shape=self._weight.shape)
        return kitchen().tensor.QuantizedTensor(data, _LAYOUTS[self._format], params)

    def _fields(self, tensors: Tensors) -> dict[str, Any]:
        def chosen(*names: str) -> dict[str, Any]:
            return {name: self._weight.options[name] for name in names}

        if self._format == PLAIN_FP8:
            return {"scale": _one(tensors["data"].device)}
        if self._format == "asym_w4a8_int8":
            groups = tensors["weight_s_rel"].view(self._weight.shape[0], -1)
            return chosen("group_size", "convrot_groupsize") | {
                "scale": groups.view(torch.float8_e4m3fn) if groups.dtype == torch.uint8 else groups,
                "s_channel": tensors["weight_s_channel"].flatten(),
                "codebook": tensors.get("weight_codebook"),
            }
        scale = tensors["weight_scale"]
        if self._format == "nvfp4":
            return {"scale": tensors["weight_scale_2"], "block_scale": scale.view(torch.float8_e4m3fn)}
        if self._format == "mxfp8":
            return {"scale": scale.view(torch.float8_e8m0fnu)}
        if self._format == "convrot_w4a4":
            return {"scale": scale.flatten()} | chosen("convrot_groupsize", "linear_dtype")
        if self._format == "int8_tensorwise":
            return {"scale": scale.view(-1, 1) if scale.numel() > 1 else scale} | chosen("convrot", "convrot_groupsize")
        return {"scale": scale}


def unpack_gguf(data: Tensor, kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    unpack, values, size = _gguf_type(kind)
    # fp16 is the dtype of the scales. In bf16 they would lose three bits.
    exact = dtype if dtype == torch.float32 else torch.float16
    with _KeptConstants() if data.is_cuda and not torch.compiler.is_compiling() else contextlib.nullcontext():
        return unpack(data.view(-1, size), values, size, exact).view(shape).to(dtype)


class _KeptConstants(TorchFunctionMode):
    """Caches diffusers' tables of shifts. It copies them to the GPU at every call, which makes the host wait."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _constant(tuple(args[0]), **kwargs) if func is torch.tensor else func(*args, **kwargs or {})


@functools.cache
def _constant(values: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


@functools.cache
def _gguf_type(name: str) -> tuple[Callable[..., Tensor], int, int]:
    """The function that unpacks blocks of this type, and the values and the bytes in a block."""
    import gguf
    from diffusers.quantizers.gguf.utils import dequantize_functions

    kind = gguf.GGMLQuantizationType[name]
    return dequantize_functions[kind], *gguf.GGML_QUANT_SIZES[kind]
