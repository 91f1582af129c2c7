"""The description of one tiny model and of a sampling job for it."""

from dataclasses import dataclass, field

import torch

from ..models import seeded

# Each makes 5 x 5 x 5 or 11 x 13 tokens, so that no count divides by 2 or 3.
FRAMES = (5, 10, 10)
FRAMES_UNPATCHED = (5, 5, 5)
SIDES = (22, 26)
SIDES_UNPATCHED = (11, 13)
TEXT_MASK = {"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 1, 0, 0]])}


@dataclass(frozen=True)
class Architecture:
    # "image", "video", "audio", "3d" or "unet".
    kind: str
    # The `unet_config` from which ComfyUI builds its class.
    config: dict
    # The latent's shape, or a list of the shapes of its streams.
    latent: tuple | list
    # What the conditioning holds beside the text.
    extras: dict = field(default_factory=dict)
    # Where the negative prompt's extras differ.
    negative: dict = field(default_factory=dict)
    # The text's shape, without the batch. Joined to the latent's tokens, eight give a sum that does not divide.
    text: tuple = (8, 64)
    # The noise mask of each stream.
    mask: list | None = None
    # Whether the latent is zeros, as some classes require.
    is_empty: bool = False
    # The sampler's inputs that differ from the usual ones.
    sampling: dict = field(default_factory=dict)
    # Where ComfyUI takes the config from. "shapes": its own detection. "header": that, and the header's `config`
    # entry. "narrowed": the tests' nodes, because detection would give a full-size model.
    source: str = "narrowed"
    prefix: str = ""
    # The shapes of tensors that the file holds and the transformer lacks.
    extra_weights: dict = field(default_factory=dict)
    # For a class with no setting for its depth: how many to keep of each list of blocks.
    blocks_kept: dict = field(default_factory=dict)
    # Under dynamic VRAM some classes compute a part in their file's dtype, so a large file cannot be in bf16.
    needs_fp32: bool = False

    def inputs(self):
        """What the `TestInputs` node reads."""
        shapes = self.latent if isinstance(self.latent, list) else [self.latent]
        return {
            "positive": [[seeded("positive", 1, *self.text), self.extras]],
            "negative": [[seeded("negative", 1, *self.text), self.extras | self.negative]],
            "samples": [torch.zeros(shape) if self.is_empty else seeded("latent", *shape) for shape in shapes],
            "mask": self.mask,
        }


def pooled(width):
    return {"pooled_output": seeded("pooled", 1, width)}


def token_ids(name, count, vocabulary=100):
    return (seeded(name, 1, count).abs() * 1000).long() % vocabulary
