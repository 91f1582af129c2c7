"""ComfyUI's patches as plain data. Its loaders have already read the LoRA files and matched their keys."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import comfy.utils
import torch

from ...dist_backend.weights.patches import Patch, misfit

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


def patchable(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the weights that ComfyUI patches. It skips buffers, and parameters of modules with sublayers."""
    shapes: dict[str, tuple[int, ...]] = {}
    for prefix, module in model.named_modules():
        own = dict(module.named_parameters(prefix, recurse=False))
        if own and all(next(child.parameters(), None) is None for child in module.children()):
            shapes |= {name: tuple(weight.shape) for name, weight in own.items()}
    return shapes


def as_data(patches: Mapping[str, Sequence[Any]], shapes: Mapping[str, Sequence[int]]) -> dict[str, list[Patch]]:
    """Convert ComfyUI's patches to `Patch` lists. One that does not fit is logged and left out, as in ComfyUI."""
    plain: dict[str, list[Patch]] = {}
    for key, listed in patches.items():
        name = key.removeprefix(_PREFIX)
        if name == key:
            raise Unsupported(f"a patch outside the transformer, on {key}")
        if name not in shapes:
            logging.warning("The patch on %s is not applied, because ComfyUI patches no such table.", key)
            continue
        shape = shapes[name]
        for entry in listed:
            patch = _translate(key, *entry)
            if patch.grows_to and (len(shape) != 2 or patch.grows_to[0] != shape[0]):
                raise Unsupported(f"a patch that changes the shape of {key} to {patch.grows_to}")
            patch = _reshaped(patch, shape)
            if problem := misfit(shape, patch):
                if name.startswith(_HEAD_BANKS) or patch.kind == "set":
                    raise Unsupported(f"a LoRA that gives {key} another shape, as a bank of output heads does,")
                logging.error(
                    "ERROR %s %s is not applied: %s. Is this LoRA for another model?", patch.kind, key, problem
                )
            else:
                plain.setdefault(name, []).append(patch)
                shape = patch.grows_to or shape
    return plain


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
