"""For packs that run a model by code of their own, the template of ComfyUI's that does the same job."""

import re

# By a pattern for the loader's kind and its file. The first that matches is used.
TEMPLATES = {
    r"WanVideo.*vace": "video_wan_vace_14B_v2v",
    r"WanVideo.*s2v": "video_wan2_2_14B_s2v",
    r"WanVideo.*animate": "video_wan_animate2",
    r"(WanVideo|MultiTalk).*talk|MultiTalk": "video_wan2_1_infinitetalk",
    r"WanVideo.*(ti2v|(?<![\d._])5B|_5B)": "video_wan2_2_5B_ti2v",
    r"WanVideo.*2[._]?2.*i2v": "video_wan2_2_14B_i2v",
    r"WanVideo.*i2v": "image_to_video_wan",
    r"WanVideo.*2[._]?2": "video_wan2_2_14B_t2v",
    r"WanVideo": "text_to_video_wan",
    r"SeedVR2": "utility_seedvr2_3b_int8_upscale_video",
    r"HyVideo": "hunyuan_video_text_to_video",
}


def template_for(kind: str, file: str) -> str | None:
    return next((name for each, name in TEMPLATES.items() if re.match(each, f"{kind} {file}", re.IGNORECASE)), None)
