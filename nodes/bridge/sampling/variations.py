"""What the sampler nodes share: their lists of inputs, and joining each item's variations into one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ....dist_backend.utils.shares import end_to_end

Inputs = dict[str, Any]
SEEDS = 2**64
MOST_VARIATIONS = 4096


def items_of(lists: Mapping[str, list[Any]]) -> tuple[list[Inputs], list[int]]:
    """Each item's inputs, and how many variations it has. As in ComfyUI, a shorter list repeats its last item."""
    length = max(map(len, lists.values())) if all(lists.values()) else 0
    items = [{name: each[min(at, len(each) - 1)] for name, each in lists.items()} for at in range(length)]
    return items, [item.pop("variations", 1) for item in items]


def batched(latents: Sequence[Inputs], counts: Sequence[int]) -> list[Inputs]:
    return [_joined(latents[span.start : span.stop]) for span in end_to_end(counts)]


def _joined(latents: Sequence[Inputs]) -> Inputs:
    latent, samples = dict(latents[0]), [each["samples"] for each in latents]
    if samples[0].is_nested:
        streams = zip(*(each.unbind() for each in samples), strict=True)
        latent["samples"] = type(samples[0])([torch.cat(stream) for stream in streams])
    else:
        latent["samples"] = torch.cat(samples)
    if "batch_index" in latent:
        latent["batch_index"] = list(latent["batch_index"]) * len(latents)
    return latent
