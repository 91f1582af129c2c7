"""Whether a model will run on the workers, by its file's name. A running ComfyUI knows better, from the header."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from .graph import Node, downstream
from .sources import is_loader

PICKLED = "It is a pickled file, which the workers never open."
DETECTOR = "It is a detector or a depth estimator, and is left on the stock loader."
PICKLES = (".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl")
_DETECTORS = r"^(sam3|lotus|sdpose|rt_detr)"
_OWN_ENGINES = r"Nunchaku|TensorRT"
# Models by their files' names. The first that matches is used.
MODELS = {
    "Anima": r"^anima[-_]",
    "AuraFlow": r"^aura_?flow",
    "Boogu": r"^boogu",
    "ChromaRadiance": r"^chroma.*radiance",
    "CosmosT2IPredict2": r"^cosmos.predict2",
    "ErnieImage": r"^ernie",
    "GenmoMochi": r"^mochi",
    "HiDream": r"^hidream.[ie]1",
    "HiDreamO1": r"^hidream.o1",
    "HunyuanImage21": r"^hunyuan_?image",
    "Ideogram4": r"^ideogram4",
    "JoyImage": r"^joyai",
    "Kandinsky5": r"^kandinsky5",
    "Lens": r"^lens_",
    "LongCatImage": r"^longcat.image",
    "Lumina2": r"^(lumina|netayume|newbie)",
    "MageFlow": r"^mage_flow",
    "Omnigen2": r"^omnigen2",
    "Flux": r"^ovis.image",
    "PiD": r"^pid_",
    "PixelDiTT2I": r"^pixeldit",
    "SeedVR2": r"^seedvr2",
    "WAN21_CausalAR_T2V": r"^causal_forcing",
    "WAN21_HuMo": r"^humo",
    "WAN21_SCAIL2": r"^wan.*scail",
    "WAN22_S2V": r"^wan.*s2v",
    "WAN22_WanDancer": r"^wan.*dancer",
    "WAN_Animate2": r"^wan_animate_2",
    "Wan Animate": r"^wan2[._]?2.*animate",
    "Wan VACE": r"^wan.*vace",
    "Wan": r"^(wan2[._]?[12]|chrono_edit)",
    "Qwen-Image 2.1": r"^qwen[_-]image[_-]?2[._]?1(?!\d)",
    "Qwen-Image": r"^(qwen_image|firered-image-edit)",
    "Chroma": r"^chroma",
    "CogVideoX": r"^(cogvideo|void_pass)",
    "Flux.1": r"^flux\.?1-",
    "Flux.2": r"^flux-?2[-_]",
    "HunyuanVideo": r"^(hunyuan_?video|capybara)",
    "Krea 2": r"^krea2",
    "LTX-2": r"^ltx-2",
    "LTX-Video": r"^(ltx-video|ltxv)",
    "MiniMax H3": r"^minimax_h3",
    "PixArt": r"^pixart",
    "SD3": r"^sd3",
    "Z-Image": r"^z_image",
    "SDXL": r"^sd_?xl",
    "SVD_img2vid": r"^svd(?!q)",
}


@dataclass(frozen=True)
class Forecast:
    # Why it runs as stock, if it does.
    reason: str | None = None
    # One of `MODELS`, if the file's name tells it.
    model: str | None = None
    # False if only the file's name was seen.
    is_from_header: bool = False


def file_name(name: str) -> str:
    return re.split(r"[/\\]", name)[-1]


def model_of(file: str) -> str | None:
    return next((each for each, pattern in MODELS.items() if re.search(pattern, file, re.IGNORECASE)), None)


def is_detector(name: str) -> bool:
    return bool(re.search(_DETECTORS, file_name(name), re.IGNORECASE))


def of_loader(kind: str) -> Forecast | None:
    """For a loader whose models never run on the workers, whatever the file."""
    if engine := re.search(_OWN_ENGINES, kind):
        return Forecast(f"It runs in {engine[0]}'s own engine.")
    return None


def is_pickled(name: str) -> bool:
    return name.lower().endswith(PICKLES)


def by_name(nodes: Mapping[str, Node], loader: str, name: str) -> Forecast:
    file = file_name(name).lower()
    if is_detector(file):
        return Forecast(DETECTOR)
    if is_pickled(file) and is_loader(nodes[loader]):
        return Forecast(PICKLED)
    return Forecast(model=model_of(file))


def acting_on(nodes: Mapping[str, Node], loader: str) -> list[str]:
    """The nodes that a loader's model goes through, and those that reach into it through the conditioning."""
    controls = (at for at, node in nodes.items() if node.consumers and _reaches_inside(node))
    return [*downstream(nodes, loader), *controls]


def _reaches_inside(node: Node) -> bool:
    if node.kind == "StyleModelApply":
        return "attn_bias" in node.widgets
    return ("ControlNet" in node.kind and "Apply" in node.kind) or "HOOKS" in node.outputs.values()
