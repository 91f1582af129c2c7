"""Which way a model will run, told from its file's name. A running ComfyUI knows better, from the file's header."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ...dist_backend.models.families import all_families
from ...dist_backend.models.families.record import Family
from .graph import Node, downstream
from .sources import is_loader

FAMILY, COMFYUI, STOCK = "family", "comfyui", "stock"
UNET = "It is a U-Net, whose convolutions cannot be shared out by token."
LIKE_A_UNET = "By its file's name and its workflow, it is a U-Net, which cannot be shared out by token."
PICKLED = "It is a pickled file, which the workers never open."
DETECTOR = "It is a detector or a depth estimator, and is left on the stock loader."
PICKLES = (".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl")
_DETECTORS = r"^(sam3|lotus|sdpose|rt_detr)"
_UNETS = (
    r"(?<!lt)xl(?![a-z])|sdx[ls]|^(svd(?!q)|sv3d|v[12]-|sd[-_ ]?[12]|playground|stage_[bc])"
    r"|cascade|zero123|pony|illustrious"
)
_OWN_ENGINES = r"Nunchaku|TensorRT"
# ComfyUI's classes that have no family record, by their files' names.
CLASSES = {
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
}
# Nodes that only a transformer's workflow has.
_TRANSFORMER_NODES = re.compile(r"Flux|SD3|LTX|Wan|Qwen|Hunyuan|AuraFlow|Chroma|Mochi|Cosmos|Lumina|Audio|Ace|HiDream")
# These nodes act outside the model, or only on its weights, and so work with every family.
_AROUND = (
    *("KSampler*", "SamplerCustom*", "*Guider", "*Scheduler", "ModelSampling*", "LoraLoader", "LoraLoaderModelOnly"),
    *("CFGNorm", "CFGZeroStar", "CFGOverride", "APG", "EasyCache", "LazyCache", "*ContextWindowsManual"),
    *("DifferentialDiffusion", "ModelComputeDtype", "TorchCompileModel", "ComfySwitchNode", "GetICLoRAParameters"),
    *("RescaleCFG", "RenormCFG", "TCFG", "FreSca", "Mahiro", "TemporalScoreRescaling", "Epsilon Scaling"),
    *("MiniMaxH3SigmaShift", "ModelAttentionBackend", "ParallelDiT*"),
)


@dataclass(frozen=True)
class Forecast:
    way: str
    # Why it runs as stock.
    reason: str | None = None
    family: Family | None = None
    # ComfyUI's class, for a model with no family, if it is known.
    model_class: str | None = None
    # False if only the file's name was seen.
    is_from_header: bool = False


def file_name(name: str) -> str:
    return re.split(r"[/\\]", name)[-1]


def family_of(file: str) -> Family | None:
    return next((family for family in all_families() if re.search(family.files, file, re.IGNORECASE)), None)


def is_detector(name: str) -> bool:
    return bool(re.search(_DETECTORS, file_name(name), re.IGNORECASE))


def of_loader(kind: str) -> Forecast | None:
    """For a loader whose models never run on the workers, whatever the file."""
    if engine := re.search(_OWN_ENGINES, kind):
        return Forecast(STOCK, f"It runs in {engine[0]}'s own engine.")
    return None


def by_name(nodes: Mapping[str, Node], loader: str, name: str) -> Forecast:
    file = file_name(name).lower()
    if is_detector(file):
        return Forecast(STOCK, DETECTOR)
    if file.endswith(PICKLES) and is_loader(nodes[loader]):
        return Forecast(STOCK, PICKLED)
    if family := family_of(file):
        return Forecast(FAMILY, family=family)
    if model_class := next((each for each, pattern in CLASSES.items() if re.search(pattern, file)), None):
        return Forecast(COMFYUI, model_class=model_class)
    if re.search(_UNETS, file):
        return Forecast(STOCK, UNET)
    # Most checkpoints with names of their own are tuned from Stable Diffusion 1.5 or XL.
    if "checkpoint" in nodes[loader].kind.lower() and not any(
        _TRANSFORMER_NODES.search(n.kind) for n in nodes.values()
    ):
        return Forecast(STOCK, UNET)
    return Forecast(COMFYUI)


def acting_on(nodes: Mapping[str, Node], loader: str) -> list[str]:
    """The nodes that a loader's model goes through, and those that reach into it through the conditioning."""
    controls = (at for at, node in nodes.items() if node.consumers and _reaches_inside(node))
    return [*downstream(nodes, loader), *controls]


def beyond_family(nodes: Mapping[str, Node], loader: str, family: Family) -> list[str]:
    """The nodes that act on a loader's model, and are not known to leave it on the family engine."""
    known = (*_AROUND, *(f"{each}*" for each in family.nodes))
    return [at for at in acting_on(nodes, loader) if not any(fnmatchcase(nodes[at].kind, each) for each in known)]


def _reaches_inside(node: Node) -> bool:
    if node.kind == "StyleModelApply":
        return "attn_bias" in node.widgets
    return ("ControlNet" in node.kind and "Apply" in node.kind) or "HOOKS" in node.outputs.values()
