"""A job for each variant of the most used models: its conditioning and latent, as stock nodes would make them.

No token count divides by 2, 3 or 4, and most latents have an odd side.
"""

from dataclasses import dataclass, field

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
    # Where the negative prompt's extras differ.
    negative: dict = field(default_factory=dict)
    # Large convolutions in bf16 take minutes on some processors.
    has_bf16: bool = True

    def inputs(self):
        """What the `TestInputs` node reads."""
        return {
            "positive": [[seeded("positive", 1, self.text_tokens[0], self.text_width), self.extras]],
            "negative": [[seeded("negative", 1, self.text_tokens[1], self.text_width), self.extras | self.negative]],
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


def ltx_guides(pixel_mask=None):
    """Two frames after the video: a whole guide, and a sparse one of which the mask keeps every other column."""
    mask = all_but_first_frame(1, 1, 5, 5, 7)
    mask[:, :, 3], mask[:, :, 4] = 0.3, 0.0
    mask[:, :, 4, :, 1::2] = -1
    starts = torch.cartesian_prod(torch.tensor([9, 0]), torch.arange(5) * 32, torch.arange(7) * 32).T
    guides = [
        {"pre_filter_count": 35, "strength": strength, "pixel_mask": own, "latent_shape": [1, 5, 7]}
        for strength, own in ((0.7, pixel_mask), (0.2, None))
    ]
    places = torch.stack([starts, starts + torch.tensor([[8], [32], [32]])], dim=-1)[None]
    return {"keyframe_idxs": places, "guide_attention_entries": guides}, [mask]


def references(channels, *frames, method=None):
    latents = [seeded("reference", 1, channels, *frames, *size) for size in ((6, 7), (3, 10))]
    return {"reference_latents": latents} | ({"reference_latents_method": method} if method else {})


UNPROCESSED = {"unprocessed_ltxav_embeds": True, "frame_rate": 24}
GUIDES, GUIDED = ltx_guides(seeded("region", 1, 1, 1, 10, 14).clamp(0, 1))
# ComfyUI takes only even sides for these. The grids of tokens are still odd.
EVEN = (1, 16, 3, 10, 14)
FROM_EVEN = {"concat_latent_image": seeded("image", *EVEN), "concat_mask": all_but_first_frame(1, 1, *EVEN[2:])}
VACE = {
    "vace_frames": [seeded(name, 1, 32, *EVEN[2:]) for name in "ab"],
    "vace_mask": [seeded(name, 1, 64, *EVEN[2:]).sign().relu() for name in "ab"],
    "vace_strength": [0.8, 0.5],
}
POSE = {"pose_video_latent": seeded("pose", 1, 16, 1, 10, 14)}
# Blocks of one colour, so that its recording packs small.
FACE = {"face_video_pixels": torch.nn.functional.interpolate(seeded("face", 1, 3, 1, 4, 4), (1, 512, 512))}
STILL = (1, 16, 1, 9, 14)
TEXT_MASK = {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0, 0]])}
HUNYUAN = {"pooled_output": seeded("pooled", 1, 768), "guidance": 2.0}
HUNYUAN_15 = {
    "pooled_output": None,
    "conditioning_byt5small": seeded("glyphs", 1, 3, 1472),
    "clip_vision_output": seeded("clip", 1, 3, 1152),
}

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
    "minimax_wide_references": Case("minimax_wide", 64, MINIMAX, MINIMAX_REFERENCES),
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
    "ltx20_t2v": Case("ltx20", 48, LTX, UNPROCESSED),
    "ltx25_guides": Case(
        "ltx25", 40, LTX, UNPROCESSED | GUIDES | {"ref_audio": {"tokens": seeded("voice", 1, 3, 128)}}, GUIDED
    ),
    "ltx_video_t2v": Case("ltx_video", 64, LTX[:1], TEXT_MASK),
    "ltx_video_guides": Case("ltx_video", 64, LTX[:1], TEXT_MASK | GUIDES, GUIDED),
    "wan_fun_reference": Case(
        "wan_fun",
        64,
        (EVEN,),
        FROM_EVEN
        | {
            "concat_latent_image": seeded("control", 1, 32, *EVEN[2:]),
            "reference_latents": [seeded("r", 1, 16, 1, 10, 14)],
        },
    ),
    "wan_camera": Case(
        "wan_camera", 64, ((1, 16, 1, 6, 10),), {"camera_conditions": seeded("rays", 1, 24, 1, 48, 80).sign()}
    ),
    "wan_context_latents": Case(
        "wan_t2v",
        4096,
        (VIDEO,),
        {"context_latents": references(16, 1)["reference_latents"], "time_dim_concat": seeded("more", *STILL)},
        text_tokens=(2, 2),
    ),
    "wan_vace": Case("wan_vace", 64, (EVEN,), VACE),
    "wan_animate_pose": Case("wan_animate", 64, (EVEN,), FROM_EVEN | POSE),
    "wan_animate_face": Case("wan_animate", 64, (EVEN,), FROM_EVEN | POSE | FACE, text_tokens=(7, 5), has_bf16=False),
    "flux2_references": Case("flux2", 64, ((1, 128, 5, 7),), {"guidance": 2.0} | references(128)),
    "flux2_klein_timestep_zero": Case(
        "flux2_klein", 64, ((1, 128, 5, 7),), references(128, method="index_timestep_zero")
    ),
    "chroma": Case("chroma", 64, (PICTURE,), {"guidance": 2.0}),
    "qwen_with_text_mask": Case("qwen", 64, (STILL,), TEXT_MASK),
    "qwen_edit_offset": Case("qwen", 64, (STILL,), references(16, 1, method="offset")),
    "qwen_edit_2511": Case("qwen_2511", 64, (STILL,), references(16, 1)),
    "qwen_layered": Case("qwen_layered", 64, ((1, 16, 3, 9, 14),), references(16, 1)),
    "qwen21_edit": Case("qwen21", 64, ((1, 64, 5, 7),), references(64) | {"image_slots": [2, 4]}),
    "qwen21_unfused": Case("qwen21_unfused", 64, ((1, 64, 4, 7),), TEXT_MASK),
    "krea2": Case("krea2", 192, (STILL,), references(16, 1)),
    "krea2_references": Case("krea2", 192, (STILL,), references(16, 1, method="index_timestep_zero")),
    "z_image": Case("z_image", 64, (PICTURE,)),
    "hunyuan_guiding_frame": Case("hunyuan", 64, (EVEN,), HUNYUAN | {"guiding_frame_index": 0}),
    "hunyuan_reference_and_text_mask": Case(
        "hunyuan",
        64,
        (EVEN,),
        HUNYUAN | TEXT_MASK | {"ref_latent": seeded("r", 1, 16, 1, 10, 14)},
        text_tokens=(7, 5),
        negative={"attention_mask": torch.tensor([[1, 1, 1, 0, 0]])},
    ),
    "hunyuan_15_i2v": Case("hunyuan_15", 64, ((1, 32, 3, 5, 7),), HUNYUAN_15),
    "hunyuan_15_super_resolution": Case(
        "hunyuan_sr",
        64,
        ((1, 32, 3, 5, 7),),
        {"pooled_output": None, "concat_latent_image": seeded("low", 1, 66, 3, 5, 7)},
    ),
    "sd35": Case("sd35", 64, (PICTURE,), POOLED),
    "cogvideox": Case("cogvideox", 64, (VIDEO,)),
    "cogvideox_15_i2v": Case("cogvideox_15", 64, (VIDEO,), FROM_IMAGE),
    "cogvideox_learned_positions": Case("cogvideox_learned", 64, (VIDEO,), FROM_IMAGE),
    "pixart_sigma": Case("pixart_sigma", 64, ((1, 4, 30, 38),)),
    "pixart_alpha": Case("pixart_alpha", 64, ((1, 4, 30, 38),), {"width": 304, "height": 240}),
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
# The exchanges that swap the hidden state.
SWAPS = {name: AXES["ulysses"] | {"exchange": name} for name in ("hidden", "recompute")}
MOST_USED = ["wan21_i2v", "flux_kontext", "minimax_keyframes", "ltx23_i2v"]
# One case of each of the most used models.
CONFORMANCE = {
    "MiniMax H3": "minimax_keyframes",
    "LTX-2": "ltx25_guides",
    "Z-Image": "z_image",
    "Wan": "wan_fun_reference",
    "Wan VACE": "wan_vace",
    "Wan Animate": "wan_animate_pose",
    "Qwen-Image": "qwen_edit_2511",
    "Qwen-Image 2.1": "qwen21_edit",
    "Krea 2": "krea2_references",
    "Flux.2": "flux2_references",
    "Flux.1": "flux_kontext",
    "HunyuanVideo": "hunyuan_guiding_frame",
    "SD3": "sd35",
    "Chroma": "chroma",
    "LTX-Video": "ltx_video_guides",
    "CogVideoX": "cogvideox_15_i2v",
    "PixArt": "pixart_alpha",
}
TOLERANCE = 1e-4


def distance(ours, reference):
    """The largest error over the largest value, for the worst of the streams."""
    ours, reference = ([each] if isinstance(each, torch.Tensor) else each for each in (ours, reference))
    assert [each.shape for each in ours] == [each.shape for each in reference]
    errors = [(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in zip(ours, reference, strict=True)]
    return float(torch.stack(errors).max())


def rms_distance(ours, reference):
    """The root mean square of the errors. It varies less than the largest, so two roundings can be compared by it."""
    return float(
        torch.cat([(a.float() - b.float()).flatten() for a, b in zip(ours, reference, strict=True)])
        .square()
        .mean()
        .sqrt()
    )
