"""The ControlNets of Qwen-Image and Z-Image that ComfyUI loads as model patches. They run on the workers."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import comfy.model_management as management
import comfy.utils
import folder_paths
import torch

from ....dist_backend.errors import InputError
from ....dist_backend.weights.files import file_stamp, read_part
from ....dist_backend.weights.header import Header
from ....dist_backend.weights.reader import read_tensor
from ...native.fingerprints import weight_fingerprint
from ..compat import refusal
from ..model.module_changes import has_hooks_or_patches
from .stock_options import Fields, is_stock, take_patches

_FOLDER = "model_patches"
_QWEN, _Z_IMAGE = "DiffSynthCnetPatch", "ZImageControlPatch"
_FUN_NAMES = {
    ".qkv.": (".to_q.", ".to_k.", ".to_v."),
    ".out.": (".to_out.0.",),
    ".q_norm.": (".norm_q.",),
    ".k_norm.": (".norm_k.",),
}
# Each model's file, and the fingerprints of the weights that it was found by.
_FILES: "weakref.WeakKeyDictionary[Any, tuple[tuple[str, str], list[Any]]]" = weakref.WeakKeyDictionary()
# Each patch's encoded picture, and the size that it is for.
_HINTS: "weakref.WeakKeyDictionary[Any, tuple[Any, torch.Tensor]]" = weakref.WeakKeyDictionary()


def _is(patch: Any, *kinds: str) -> bool:
    return is_stock(type(patch), "nodes_model_patch", *kinds)


def addon_of(options: Fields) -> tuple[str, str] | None:
    """The path and the stamp of the ControlNet in these `transformer_options`."""
    patches = options.get("patches", {}).get("double_block", [])
    if len(patches) != 1 or not _is(patches[0], _QWEN, _Z_IMAGE):
        return None
    model = patches[0].model_patch.model
    if getattr(model, "broken", False):
        raise refusal(["version 2.0 of Z-Image's Fun ControlNet, whose refiners are empty (2.1 works)"])
    if has_hooks_or_patches(model, patches[0].model_patch):
        raise refusal(["a ControlNet that another node has patched"])
    weights = [weight_fingerprint(each) for each in model.state_dict().values()]
    if model not in _FILES or _FILES[model][1] != weights or not _is_unchanged(*_FILES[model][0]):
        _FILES[model] = _find(model), weights
    return _FILES[model][0]


def _is_unchanged(path: str, stamp: str) -> bool:
    return os.path.exists(path) and file_stamp(path) == stamp


def _names_in(header: Header, name: str) -> list[str]:
    """The file's names for the parts of ComfyUI's tensor `name`. The Fun ControlNet's files have diffusers' names."""
    for own, theirs in _FUN_NAMES.items():
        if own in name and name not in header.entries:
            return [name.replace(own, each) for each in theirs]
    return [name]


def _find(model: torch.nn.Module) -> tuple[str, str]:
    """The path and stamp of a model patch's file. ComfyUI keeps no path, so the file is found by its weights."""
    # Small weights first, since they rule out most files.
    weights = sorted(model.state_dict().items(), key=lambda each: each[1].numel())

    def has(header: Header, name: str, own: torch.Tensor) -> bool:
        parts = [header.entries.get(each) for each in _names_in(header, name)]
        pairs = zip(parts, own.chunk(len(parts)), strict=True)
        return all(
            part and torch.equal(read_tensor(part.data).to(own.dtype).float(), rows.cpu().float())
            for part, rows in pairs
        )

    for name in folder_paths.get_filename_list(_FOLDER):
        try:
            header = read_part(folder_paths.get_full_path_or_raise(_FOLDER, name), "")
        except InputError:
            continue
        if all(has(header, *each) for each in weights):
            return header.path, header.stamp
    raise refusal([f"a ControlNet whose weights are in no safetensors file of models/{_FOLDER}"])


def _hint(patch: Any, sides: Sequence[int]) -> Fields:
    """The ControlNet's inputs for a latent of that height and width. The patch's own methods encode its pictures."""
    height, width = (side * patch.vae.spacial_compression_encode() for side in sides)

    def fitted(image: torch.Tensor | None) -> torch.Tensor | None:
        if image is None:
            return None
        return comfy.utils.common_upscale(image.movedim(-1, 1), width, height, "area", "center").movedim(1, -1)

    if patch not in _HINTS or _HINTS[patch][0] != (height, width):
        hint = patch.encoded_image
        if hint is None or patch.encoded_image_size != (height, width):
            loaded = management.loaded_models(only_currently_used=True)
            if _is(patch, _QWEN):
                hint = patch.model_patch.model.process_input_latent_image(patch.encode_latent_cond(fitted(patch.image)))
            else:
                hint = patch.encode_latent_cond(fitted(patch.image), fitted(patch.inpaint_image))
            management.load_models_gpu(loaded)
        _HINTS[patch] = (height, width), hint
    return {"hint": _HINTS[patch][1], "hint_strength": float(patch.strength)}


def qwen_control(fields: Fields, options: Fields) -> Fields:
    found = take_patches(options, "double_block", lambda patch: _is(patch, _QWEN))
    return _hint(found[0], fields["x"].shape[-2:]) if found else {}


def z_image_control(fields: Fields, options: Fields) -> Fields:
    for kind in ("noise_refiner", "double_block"):
        found = take_patches(options, kind, lambda patch: _is(patch, _Z_IMAGE))
    # Z-Image pads the latent to whole tokens before its patches see it.
    return _hint(found[0], [side + side % 2 for side in fields["x"].shape[-2:]]) if found else {}
