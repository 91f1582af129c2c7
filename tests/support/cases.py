"""One sampling job for each family variant: a model, conditioning and a latent, as stock nodes would make them.

No token count divides by 2, 3 or 4, and most latents have an odd side.
"""

from dataclasses import dataclass, field

import pytest
import torch

from .models import seeded


@dataclass(frozen=True)
class Case:
    model: str
    text_width: int
    # One shape, or the video's and the audio's.
    shapes: tuple
    extras: dict = field(default_factory=dict)
    mask: object = None
    text_tokens: tuple = (7, 7)

    def inputs(self):
        """What the `TestInputs` node reads."""
        return {
            "positive": [[seeded("positive", 1, self.text_tokens[0], self.text_width), self.extras]],
            "negative": [[seeded("negative", 1, self.text_tokens[1], self.text_width), self.extras]],
            "samples": [seeded("latent", *shape) for shape in self.shapes],
            "mask": self.mask,
        }


def all_but_first_frame(*shape, first=0.0):
    mask = torch.ones(shape)
    mask[:, :, 0] = first
    return mask


VIDEO = (1, 16, 5, 9, 14)
FROM_IMAGE = {"concat_latent_image": seeded("image", *VIDEO), "concat_mask": all_but_first_frame(1, 1, *VIDEO[2:])}
PICTURE = (1, 16, 9, 14)
# 2,000 is exact in bf16. Rounding any other guidance would dwarf every other error in the bf16 tests.
POOLED = {"pooled_output": seeded("pooled", 1, 32), "guidance": 2.0}
REFERENCES = POOLED | {"reference_latents": [seeded("reference", 1, 16, *size) for size in ((6, 7), (3, 10), (9, 4))]}
MINIMAX = ((1, 24, 7, 9, 10), (1, 32, 2, 11))
KEYFRAMES = {
    "minimax_keyframes": [
        {"resolved_frame_index": 0, "latent": seeded("first", 1, 24, 1, 10, 10)},
        {
            "resolved_frame_index": 9,
            "latent": seeded("last", 1, 24, 1, 10, 10),
            "audio_latent": seeded("a", 1, 32, 2, 3),
        },
    ],
    "minimax_token_tags": torch.tensor([1, 0, 0, 0, 1, 1, 1]),
}
MINIMAX_REFERENCES = {
    "minimax_refs": [
        {"kind": "image", "latent_h": 4, "latent_w": 6, "latent": seeded("face", 1, 24, 1, 4, 6)},
        {"kind": "audio", "ref_audio_t": 3, "audio_latent": seeded("voice", 1, 32, 2, 3)},
    ],
    "minimax_visual_cond_noise_aug": 0.9,
    "minimax_audio_cond_noise_aug": 0.95,
}
SOFT_MASKS = [seeded("video", 1, 1, 7, 9, 10).sigmoid(), all_but_first_frame(1, 1, 2, 11, first=0.25)]
LTX = ((1, 128, 5, 5, 7), (1, 8, 13, 16))

CASES = {
    "wan_t2v": Case("wan_t2v", 4096, (VIDEO,), text_tokens=(5, 5)),
    "wan21_i2v": Case("wan21_i2v", 64, (VIDEO,), FROM_IMAGE | {"clip_vision_output": seeded("clip", 1, 5, 1280)}),
    "wan21_i2v_without_clip": Case("wan21_i2v", 64, (VIDEO,), FROM_IMAGE),
    "wan21_flf": Case("wan21_flf", 64, (VIDEO,), FROM_IMAGE | {"clip_vision_output": seeded("clip", 1, 6, 1280)}),
    "wan22_i2v": Case("wan22_i2v", 64, (VIDEO,), FROM_IMAGE),
    "wan22_5b": Case("wan22_5b", 64, ((1, 48, 5, 9, 10),), mask=[all_but_first_frame(1, 1, 5, 9, 10)]),
    "flux_dev": Case("flux_dev", 64, (PICTURE,), POOLED),
    "flux_schnell": Case("flux_schnell", 64, (PICTURE,), POOLED, text_tokens=(7, 11)),
    "flux_kontext": Case("flux_dev", 64, (PICTURE,), REFERENCES),
    "flux_kontext_index": Case("flux_dev", 64, (PICTURE,), REFERENCES | {"reference_latents_method": "index"}),
    "flux_kontext_uxo": Case("flux_dev", 64, (PICTURE,), REFERENCES | {"reference_latents_method": "uxo"}),
    "flux_fill": Case("flux_fill", 64, (PICTURE,), POOLED | {"concat_latent_image": seeded("image", *PICTURE)}),
    "flux_one_token": Case("flux_dev", 64, ((1, 16, 2, 2),), text_tokens=(1, 1)),
    "minimax_t2v": Case("minimax_pruned", 64, MINIMAX),
    "minimax_keyframes": Case("minimax_pruned", 64, MINIMAX, KEYFRAMES, SOFT_MASKS),
    "minimax_unpruned_references": Case("minimax_full", 64, MINIMAX, MINIMAX_REFERENCES),
    "ltx23_i2v": Case(
        "ltx23",
        128,
        LTX,
        {"unprocessed_ltxav_embeds": True, "frame_rate": 24},
        [all_but_first_frame(1, 1, 5, 5, 7, first=0.3)],
    ),
    "ltx23_silent_with_text_mask": Case(
        "ltx23", 128, LTX[:1], {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0, 0]])}
    ),
    "ltx23_two_tokens": Case("ltx23", 128, ((1, 128, 1, 1, 2), LTX[1])),
}

# Ordered by worker count, so that one pool serves several in a row.
SPLITS = {
    "one_worker": {"ulysses_degree": 1},
    "ulysses2": {"ulysses_degree": 2},
    "ring2": {"ring_degree": 2},
    "cfg": {"use_cfg_parallel": True},
    "ulysses3": {"ulysses_degree": 3},
    "ring3": {"ring_degree": 3},
    "ulysses2_ring2": {"ulysses_degree": 2, "ring_degree": 2},
    "cfg_ulysses2": {"ulysses_degree": 2, "use_cfg_parallel": True},
    "cfg_ring2": {"ring_degree": 2, "use_cfg_parallel": True},
}
# Each at a degree of 2.
AXES = {
    "data": {"data_parallel_degree": 2},
    "cfg": {"use_cfg_parallel": True},
    "ulysses": {"ulysses_degree": 2},
    "ring": {"ring_degree": 2},
    "tensor": {"tensor_parallel_degree": 2},
    "pipefusion": {"pipefusion_parallel_degree": 2},
}
ONE_OF_EACH_FAMILY = ["wan21_i2v", "flux_kontext", "minimax_keyframes", "ltx23_i2v"]
TOLERANCE = 1e-4


def slow_but_for(quick, everything):
    """Parameters of which CI has time only for some."""
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in everything]


def distance(ours, reference):
    """The largest error over the largest value, for the worst of the streams."""
    ours, reference = ([each] if isinstance(each, torch.Tensor) else each for each in (ours, reference))
    assert [each.shape for each in ours] == [each.shape for each in reference]
    errors = [(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in zip(ours, reference, strict=True)]
    return float(torch.stack(errors).max())
