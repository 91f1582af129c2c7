"""Stock's ControlNet patches for Qwen-Image and Z-Image. They hold a VAE, which cannot go to the workers.

Each encodes its pictures again in the middle of a call, if the latent has another size. That is done here instead.
"""

import copy
import weakref
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch

from ...native.calls import VaeSize

_QWEN, _Z_IMAGE = "DiffSynthCnetPatch", "ZImageControlPatch"
# For each patch: the size that it was last sent for, and the copy that was sent.
_SENT: weakref.WeakKeyDictionary[Any, tuple[tuple[int, int], Any]] = weakref.WeakKeyDictionary()


def without_vaes(patches: dict[str, list[Any]], latent: torch.Tensor) -> dict[str, list[Any]]:
    """`transformer_options["patches"]`, or a copy of it if there are such patches."""
    if not any(_is_control(each) for listed in patches.values() for each in listed):
        return patches
    return {
        kind: [_encoded(each, latent) if _is_control(each) else each for each in listed]
        for kind, listed in patches.items()
    }


def _is_control(patch: Any) -> bool:
    kind = type(patch)
    return kind.__name__ in (_QWEN, _Z_IMAGE) and kind.__module__.endswith("nodes_model_patch")


def _encoded(patch: Any, latent: torch.Tensor) -> Any:
    scale, is_qwen = patch.vae.spacial_compression_encode(), type(patch).__name__ == _QWEN
    # Z-Image pads the latent to whole tokens before its patches see it.
    height, width = (scale * (side if is_qwen else side + side % 2) for side in latent.shape[-2:])

    def fitted(image: torch.Tensor | None) -> torch.Tensor | None:
        if image is None:
            return None
        return comfy.utils.common_upscale(image.movedim(-1, 1), width, height, "area", "center").movedim(1, -1)

    if patch.encoded_image is None or patch.encoded_image_size != (height, width):
        loaded = management.loaded_models(only_currently_used=True)
        if is_qwen:
            hint = patch.model_patch.model.process_input_latent_image(patch.encode_latent_cond(fitted(patch.image)))
        else:
            hint = patch.encode_latent_cond(fitted(patch.image), fitted(patch.inpaint_image))
        patch.encoded_image, patch.encoded_image_size = hint, (height, width)
        management.load_models_gpu(loaded)
    if patch not in _SENT or _SENT[patch][0] != (height, width):
        sent = copy.copy(patch)
        sent.vae, sent.encoded_image = VaeSize(scale), patch.encoded_image.to(latent.device)
        sent.image = sent.inpaint_image = sent.mask = None
        _SENT[patch] = (height, width), sent
    return _SENT[patch][1]
