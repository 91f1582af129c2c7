"""Refusing a latent of too many tokens, before anything of that size is made."""

import math
from collections.abc import Sequence
from typing import Any

from ....dist_backend.utils.limits import require_few_tokens

# The side of a token, in cells of the latent, for a model that does not say.
_USUAL_PATCH = 2


def require_small_latent(model: Any, shape: Sequence[int]) -> None:
    patch = getattr(model, "patch_size", None) or getattr(getattr(model, "patchifier", None), "patch_size", None)
    if not isinstance(patch, int | list | tuple):
        patch = _USUAL_PATCH
    if isinstance(patch, int):
        patch = getattr(model, "patch_size_t", None) or 1, patch, patch
    # With fewer dims it is audio, or video and audio in one flat tensor.
    if len(shape) > 3:
        sides = zip(reversed(shape[2:]), (*reversed(patch), 1), strict=False)
        require_few_tokens(math.prod(-(-length // step) for length, step in sides))
