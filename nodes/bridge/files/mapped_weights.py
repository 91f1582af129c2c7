"""A MODEL whose weights are the file's own pages, so that they take no memory until something reads them."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import torch
from torch import Tensor, nn

from ....dist_backend.weights import wan_names
from ....dist_backend.weights.files import is_gguf, read_header
from ....dist_backend.weights.header import Header
from ....dist_backend.weights.safetensors_file import read_safetensors
from ...native.fingerprints import as_plain, is_shell, tensors_in, weight_fingerprint
from ...native.gguf_weights import GgufOperations, packed, unpack_outside_linear_layers
from ...native.mapped_file import MappedFile, locate, mapped_tensors
from ...native.shared_weights import shared_copy
from ...native.stock_layer import CAST_KEYS, SMALL_LAYER_BYTES, model_dtype


class _Assigning(comfy.model_patcher.ModelPatcher):
    """ComfyUI's loader keeps the file's tensors, and copies none, if its patcher says this."""

    def is_dynamic(self) -> bool:
        return True


@contextmanager
def assigning() -> Iterator[None]:
    usual, comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.CoreModelPatcher, _Assigning
    try:
        yield
    finally:
        comfy.model_patcher.CoreModelPatcher = usual


def load_mapped(path: str, options: dict[str, Any], is_dynamic: bool, is_checkpoint: bool = False) -> Any:
    """The model that the stock loader builds from this file or folder."""
    header = _in_stocks_layout(path)
    # Under dynamic VRAM, stock's own mapping is read-only.
    tensors = mapped_tensors(header, needs_writes=not is_dynamic)
    # Under --highvram, stock would first make room for the whole model on its own GPU.
    options = options | {"offload_device": torch.device("cpu")}
    for name, weight in header.entries.items() if header.is_packed else ():
        options["custom_operations"] = GgufOperations
        tensor = packed(tensors[name], weight.packing, weight.shape) if weight.packing else tensors[name]
        # Dynamic VRAM would merge a small layer's LoRAs.
        is_kept = tensor.ndim == 2 and weight.data.size > SMALL_LAYER_BYTES
        tensors[name] = tensor.dequantize() if weight.packing and not is_kept else tensor
    try:
        with assigning():
            load = _from_checkpoint if is_checkpoint else comfy.sd.load_diffusion_model_state_dict
            patcher = load(tensors, options, metadata=dict(header.metadata) or None)
    except Exception as error:
        raise header.error(
            f"cannot be loaded by ComfyUI: {error!r:.300}. Check the file, or update ComfyUI."
        ) from error
    if patcher is None:
        raise header.error("is not a diffusion model that ComfyUI knows. Check the file, or update ComfyUI.")
    if header.is_packed:
        unpack_outside_linear_layers(patcher.model)
    return patcher.model


def _from_checkpoint(tensors: dict[str, Tensor], options: dict[str, Any], metadata: Any) -> Any:
    """A checkpoint has keys beside its model's that say how to sample it, such as `v_pred`."""
    usual, management.unet_inital_load_device = management.unet_inital_load_device, lambda *_: torch.device("cpu")
    try:
        found = comfy.sd.load_state_dict_guess_config(tensors, False, False, model_options=options, metadata=metadata)
    finally:
        management.unet_inital_load_device = usual
    return found and found[0]


def is_single_safetensors(path: str) -> bool:
    """The others are GGUF files and diffusers' folders, which the stock loader does not read."""
    return not os.path.isdir(path) and not is_gguf(path)


def _in_stocks_layout(path: str) -> Header:
    header = read_header(path)
    if wan_names.is_diffusers_wan(header):
        return wan_names.with_own_names(header)
    if is_single_safetensors(path):
        return read_safetensors(path)
    # ComfyUI would drop the scales as it converts diffusers' names.
    if any(name.endswith((".weight_scale", ".scale_weight")) for name in header.entries):
        raise header.error("is a quantised folder, which ComfyUI cannot load. Use the model's single file.")
    return header


def stock_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that the stock loader would have given this weight."""
    file = None if is_shell(tensor) else MappedFile.holding(tensor := as_plain(tensor))
    return file.dtypes.get(tensor.data_ptr() - file.address, tensor.dtype) if file else tensor.dtype


class _Weight(NamedTuple):
    name: str
    table: dict[str, Any]
    key: str
    tensor: Tensor
    # None for a quantised tensor, which is replaced and never changed.
    data: Tensor | None
    # The one that ComfyUI converts it to.
    dtype: torch.dtype
    fingerprint: Hashable


class MappedWeights:
    """The weights as they were loaded. They keep the file's dtype until this process has to compute with them."""

    def __init__(self, model: nn.Module, is_dynamic: bool) -> None:
        """Under dynamic VRAM they keep it even then, as stock's do."""
        self._weights: list[_Weight] = []
        self._is_converted, self._is_dynamic = False, is_dynamic
        for prefix, module in model.named_modules():
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    if tensor is not None:
                        self._add(f"{prefix}.{key}".lstrip("."), module, table, key, tensor)

    def _add(self, name: str, module: nn.Module, table: Any, key: str, tensor: Tensor) -> None:
        dtype = model_dtype(module, key, tensor)
        if not self._is_dynamic and (file := MappedFile.holding(tensor)):
            file.dtypes[tensor.data_ptr() - file.address] = dtype
        data = None if hasattr(tensor, "__tensor_flatten__") else tensor.data
        self._weights.append(_Weight(name, table, key, tensor, data, dtype, _fingerprint(tensor)))

    def changed(self, values_too: bool) -> Iterator[str]:
        for each in self._weights:
            is_same = each.table.get(each.key) is each.tensor
            if not is_same or (values_too and _fingerprint(each.tensor) != each.fingerprint):
                yield f"a change to the weight {each.name}"

    def views(self) -> Iterator[Tensor]:
        return (each.data for each in self._weights if each.data is not None)

    def convert(self) -> None:
        """Make the weights what the stock loader's would be."""
        self._is_converted = True
        for each in self._weights:
            if each.data is not None and (dtype := stock_dtype(each.tensor)) != each.tensor.dtype:
                copy = shared_copy(as_plain(each.tensor))
                each.tensor.data = each.tensor.to(dtype) if copy is None or not locate(copy) else copy

    def restore(self) -> None:
        """Go back to the file's pages, except for weights that a node has changed or moved meanwhile."""
        if self._is_converted:
            self._is_converted = False
            for each in self._weights:
                now = each.table.get(each.key)
                if now is None or (self._is_dynamic and each.key in CAST_KEYS and now.is_cuda):
                    continue
                if _is_equal(now, each.tensor if each.data is None else each.data, each.dtype):
                    each.table[each.key] = each.tensor
                    if each.data is not None:
                        each.tensor.data = each.data


def _fingerprint(weight: Tensor) -> Hashable:
    return frozenset(map(weight_fingerprint, tensors_in(weight)))


def _is_equal(now: Any, stored: Any, converted: torch.dtype | None = None) -> bool:
    if hasattr(stored, "__tensor_flatten__"):
        if type(now) is not type(stored):
            return False
        # Only this call gives a quantised tensor the attributes that it names.
        names, others = (each.__tensor_flatten__()[0] for each in (now, stored))
        return names == others and all(_is_equal(getattr(now, name), getattr(stored, name)) for name in names)
    if now.shape != stored.shape or now.dtype not in (stored.dtype, converted) or now.is_meta:
        return False
    if now.data_ptr() == stored.data_ptr():
        return True
    one, other = (each.reshape(-1).view(torch.uint8) for each in (now.cpu(), stored.to(now.dtype)))
    return torch.equal(one, other)
