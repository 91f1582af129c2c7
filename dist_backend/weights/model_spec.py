"""How the pool names a model."""

import torch

from ..protocol.codec import Struct


class ModelSpec(Struct):
    """One version of a file in one precision."""

    path: str
    stamp: str
    storage_dtype: torch.dtype
    compute_dtype: torch.dtype
    # What tells an engine's model from any other. None for an upscale model, whose weights equal specs share.
    engine: str | None = None

    @property
    def key(self) -> str:
        return repr(self)
