"""Wan and the many models built on it. All take their sizes from the header."""

from ..cases import all_but_first_frame
from ..models import seeded
from .record import FRAMES, Architecture

SIZES = {"image_model": "wan2.1", "dim": 144, "ffn_dim": 192, "num_heads": 6, "num_layers": 2, "text_dim": 64}
CLIP = {"clip_vision_output": seeded("clip", 1, 5, 1280)}
FROM_IMAGE = {"concat_latent_image": seeded("image", 1, 16, *FRAMES), "concat_mask": all_but_first_frame(1, 1, *FRAMES)}
CAMERA = {"camera_conditions": seeded("rays", 1, 24, 5, 80, 80)}
VACE = {
    "vace_frames": [seeded("frames", 1, 32, *FRAMES)],
    "vace_mask": [seeded("mask", 1, 64, *FRAMES).sign().relu()],
    "vace_strength": [0.8],
}
HUMO = {
    "reference_latents": [seeded("reference", 1, 16, 2, *FRAMES[1:])],
    "audio_embed": seeded("speech", 1, 5, 8, 5, 1280),
}
POSE = {"pose_video_latent": seeded("pose", 1, 16, 4, *FRAMES[1:])}
# The pose is at half the video's size, so the video's grid of tokens is even. With the rest there are 145.
SCAIL_FRAMES = (5, 4, 20)
SCAIL = {
    "reference_latents": [seeded("reference", 1, 16, 1, 4, 20)],
    "pose_video_latent": seeded("pose", 1, 16, 5, 2, 10),
}
SCAIL_MASKS = {
    "driving_mask_28ch": seeded("driving", 1, 5, 28, 2, 10),
    "ref_mask_28ch": seeded("identities", 1, 6, 28, 4, 20),
}


def wan(model_type, extras=None, frames=FRAMES, mask=None, **config):
    latent = (1, config.get("out_dim", 16), *frames)
    config = SIZES | {"model_type": model_type} | config
    return Architecture("video", config, latent, extras or {}, mask=mask, source="header")


WAN = {
    "WAN21_T2V": wan("t2v"),
    "WAN22_T2V": wan("t2v", mask=[all_but_first_frame(1, 1, *FRAMES)], in_dim=48, out_dim=48),
    "WAN21_CausalAR_T2V": wan("t2v", causal_ar=True),
    "WAN21_I2V": wan("i2v", FROM_IMAGE | CLIP, in_dim=36),
    "WAN21_FunControl2V": wan("i2v", CLIP | {"concat_latent_image": seeded("control", 1, 32, *FRAMES)}, in_dim=48),
    "WAN21_Vace": wan("vace", VACE, num_layers=4, vace_layers=2, vace_in_dim=96),
    "WAN21_Camera": wan("camera", FROM_IMAGE | CLIP | CAMERA, in_dim=32),
    "WAN22_Camera": wan("camera_2.2", FROM_IMAGE | CAMERA, in_dim=36),
    "WAN22_S2V": wan(
        "s2v",
        {
            "reference_latents": [seeded("reference", 1, 16, 1, 10, 14)],
            "audio_embed": seeded("speech", 1, 25, 32, 20),
            "control_video": seeded("control", 1, 16, *FRAMES),
            "reference_motion": seeded("motion", 1, 16, 19, *FRAMES[1:]),
        },
        audio_dim=32,
        audio_inject_layers=[0, 1],
    ),
    "WAN21_HuMo": wan("humo", HUMO),
    "WAN22_Animate": wan(
        "animate",
        FROM_IMAGE | CLIP | POSE | {"face_video_pixels": seeded("face", 1, 3, 1, 512, 512)},
        in_dim=36,
        num_layers=10,
    ),
    "WAN_Animate2": wan("animate2", FROM_IMAGE | CLIP | POSE, in_dim=36),
    # It starts from the latent and takes no noise, so the seed changes nothing.
    "WAN21_FlowRVS": wan("flow_rvs"),
    "WAN21_SCAIL": wan("scail", CLIP | SCAIL, SCAIL_FRAMES, in_dim=20),
    "WAN21_SCAIL2": wan("scail2", CLIP | SCAIL | SCAIL_MASKS, SCAIL_FRAMES, in_dim=20),
    "WAN22_WanDancer": wan(
        "wandancer",
        CLIP | {"audio_embed": seeded("music", 1, 17, 35), "fps": 30.0},
        # It cuts each frame's tokens into eight runs.
        (5, 16, 10),
        in_dim=36,
        audio_inject_layers=[0, 1],
    ),
}
