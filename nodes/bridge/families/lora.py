"""ComfyUI's patches as plain data. Its loaders have already read the LoRA files and matched their keys."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor

from ....dist_backend.weights.header import FP8
from ....dist_backend.weights.patches import Merge, Patch, misfit
from ...native.stock_layer import StockLayer, dtypes_of, layers_of

_PREFIX = "diffusion_model."
# A MiniMax H3 LoRA may bring one output head for each step. The rest of that LoRA is wrong without them.
_HEAD_BANKS = ("final_layer.video_out.", "final_layer.audio_out.")


class Unsupported(Exception):
    """A patch that the workers cannot apply. The message names its kind, for use in a refusal."""


def _patch(kind: str, scale: float, **tensors: Any) -> Patch:
    return Patch(kind, {role: tensor for role, tensor in tensors.items() if tensor is not None}, scale=scale)


def _over_rank(alpha: float | None, down: Any) -> float:
    return 1.0 if alpha is None or down is None else alpha / len(down)


def _lora(up: Any, down: Any, alpha: Any, mid: Any, magnitude: Any, shape: Any) -> Patch:
    patch = _patch("lora", _over_rank(alpha, down), up=up, down=down, mid=mid, magnitude=magnitude)
    return replace(patch, grows_to=shape and list(shape))


def _loha(up1: Any, down1: Any, alpha: Any, up2: Any, down2: Any, core1: Any, core2: Any, magnitude: Any) -> Patch:
    factors = {"up1": up1, "down1": down1, "core1": core1, "up2": up2, "down2": down2, "core2": core2}
    return _patch("loha", _over_rank(alpha, down1), **factors, magnitude=magnitude)


def _lokr(whole1: Any, whole2: Any, alpha: Any, *others: Any) -> Patch:
    tensors = dict(zip(("up1", "down1", "up2", "down2", "core2", "magnitude"), others, strict=True))
    # The rank is that of the last factor that is not given whole.
    ranked = tensors["down2"] if whole2 is None else tensors["down1"] if whole1 is None else None
    return _patch("lokr", _over_rank(alpha, ranked), whole1=whole1, whole2=whole2, **tensors)


def _glora(a1: Any, a2: Any, b1: Any, b2: Any, alpha: Any, magnitude: Any) -> Patch:
    # Older files have each pair the other way round, which shows in where the rank is.
    if not (len(b2) == b1.shape[1] == a1.shape[1] == len(a2)) or len(a1) < a1.shape[1]:
        a1, a2, b1, b2 = a2, a1, b2, b1
    return _patch("glora", _over_rank(alpha, a2), up1=a1, down1=a2, up2=b1, down2=b2, magnitude=magnitude)


def _oft(blocks: Any, rescale: Any, bound: Any, magnitude: Any) -> Patch:
    # ComfyUI reads an OFT's `rescale` and does not apply it.
    return _patch("oft", bound or 0.0, blocks=blocks, magnitude=magnitude)


def _boft(blocks: Any, rescale: Any, bound: Any, magnitude: Any) -> Patch:
    return _patch("boft", bound or 0.0, blocks=blocks, rescale=rescale, magnitude=magnitude)


# By the name of ComfyUI's class. Each takes that class's `weights`.
_ADAPTERS: dict[str, Callable[..., Patch]] = {
    "LoRAAdapter": _lora,
    "LoHaAdapter": _loha,
    "LoKrAdapter": _lokr,
    "GLoRAAdapter": _glora,
    "OFTAdapter": _oft,
    "BOFTAdapter": _boft,
}


def as_data(patcher: Any, model: torch.nn.Module) -> dict[str, list[Patch]]:
    """Convert a MODEL's patches to `Patch` lists. One that does not fit is logged and left out, as in ComfyUI."""
    if outside := [key for key in patcher.patches if not key.startswith(_PREFIX)]:
        raise Unsupported(f"a patch outside the transformer, on {outside[0]}")
    plain, unapplied = {}, set(patcher.patches)
    for name, module in layers_of(model):
        layer = StockLayer(_PREFIX + name, module, patcher.patches, patcher.is_dynamic())
        for key in layer.weights if layer.takes_patches else ():
            unapplied.discard(f"{layer.name}.{key}")
            if patches := _on_weight(layer, key, patcher):
                plain[f"{name}.{key}"] = patches
    for key in unapplied:
        logging.warning("The patch on %s is not applied, because ComfyUI patches no such table.", key)
    return plain


def _on_weight(layer: StockLayer, key: str, patcher: Any) -> list[Patch]:
    weight, name = layer.weights[key], f"{layer.name}.{key}"
    patches, is_quantised = _fitting(name, layer.patches_on(key), weight.shape), isinstance(weight, QuantizedTensor)
    if is_quantised and patcher.is_dynamic() and not (patches or layer.paged_keys):
        # Dynamic VRAM quantises a small layer again even if it has no patch.
        patches = [Patch("diff", {"value": torch.zeros(weight.shape)})]
    if not patches:
        return []
    is_random = is_quantised or layer.dtype(key) in FP8 or patcher.model.get_dtype() in FP8
    if is_random and not weight.is_meta and (other := next((x for x in patches if not x.has_comfyuis_bits), None)):
        raise Unsupported(f"a patch of the kind {other.kind} on {name}, whose sum is rounded at random")
    merge = _merge(layer, key, patcher)
    return [replace(patch, merge=merge) for patch in patches]


def _merge(layer: StockLayer, key: str, patcher: Any) -> Merge:
    """The table in `stock_layer.py` has the rules."""
    if key in layer.paged_keys:
        product = total = layer.likely_compute_dtype(*dtypes_of(patcher))
    else:
        is_patched, product = layer.patches_on(key), torch.float32
        total = management.lora_compute_dtype(patcher.load_device) if is_patched else layer.weights[key].dtype
    return Merge(product, total, layer.dtype(key), layer.seed(key))


def _fitting(key: str, entries: Sequence[Any], shape: Sequence[int]) -> list[Patch]:
    patches = []
    for entry in entries:
        patch = _translate(key, *entry)
        if patch.grows_to and (len(shape) != 2 or patch.grows_to[0] != shape[0]):
            raise Unsupported(f"a patch that changes the shape of {key} to {patch.grows_to}")
        patch = _reshaped(patch, shape)
        if problem := misfit(shape, patch):
            if key.removeprefix(_PREFIX).startswith(_HEAD_BANKS) or patch.kind == "set":
                raise Unsupported(f"a LoRA that gives {key} another shape, as a bank of output heads does,")
            logging.error("ERROR %s %s is not applied: %s. Is this LoRA for another model?", patch.kind, key, problem)
        else:
            patches.append(patch)
            shape = patch.grows_to or shape
    return patches


def _reshaped(patch: Patch, shape: Sequence[int]) -> Patch:
    """ComfyUI reshapes a LoRA's product to its weight, so factors that were saved transposed still apply."""
    if patch.is_low_rank and misfit(shape, patch) and not misfit(shape, other := replace(patch, kind="reshaped")):
        return other
    return patch


def _translate(key: str, strength: float, value: Any, model_strength: float, offset: Any, function: Any) -> Patch:
    if isinstance(value, list) or model_strength != 1:
        raise Unsupported(f"a model merge, on {key}")
    if (offset and offset[0] != 0) or function not in (None, comfy.utils.swap_scale_shift):
        raise Unsupported(f"a patch on some columns, or through a function, of {key}")
    if type(value).__name__ in _ADAPTERS:
        patch = _ADAPTERS[type(value).__name__](*value.weights)
    else:
        kind, parts = _kind_and_parts(value)
        if kind not in ("diff", "set") or not isinstance(parts[0], torch.Tensor):
            raise Unsupported(f"a patch of the kind {kind}, on {key}")
        grows = len(parts) > 1 and parts[1].get("pad_weight")
        patch = Patch(kind, {"value": parts[0]}, grows_to=list(parts[0].shape) if grows else None)
    return replace(patch, strength=float(strength), rows=offset and list(offset[1:]), swapped=function is not None)


def _kind_and_parts(value: Any) -> tuple[str, Any]:
    if not isinstance(value, tuple):
        return type(value).__name__, None
    return ("diff", value) if len(value) == 1 else (value[0], value[1])
