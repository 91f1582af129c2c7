"""Whether the family engine computes a model as the installed ComfyUI does."""

from typing import Any

import torch


def disagreement(model_config: Any, meta_weights: dict[str, torch.Tensor]) -> str | None:
    """Why the family engine may not compute this model as ComfyUI does, as a noun phrase, or None if it does."""
    if any("to_gate_compress" in name for name in meta_weights):
        return "MiniMax H3's gated compression"
    return None
