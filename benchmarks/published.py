"""Speed-ups that others have published, with the workload and the hardware that we assume for each."""

from dataclasses import dataclass, replace

from ..dist_backend.planning.config import FROM_HIDDEN_STATE
from ..dist_backend.planning.cost import LayerShape, ModelShape, Split, Work
from ..dist_backend.planning.hardware import FABRICS, Fabric


def _joint(width: int, heads: int, hidden: int, blocks: int, is_gated: bool = False) -> ModelShape:
    """Text and picture attend together, as in Flux."""
    both, inner = ("text", "image"), heads * 128
    terms = [
        LayerShape(blocks, both, both, heads, inner, 2 * width * inner, 2 * width * inner),
        LayerShape(blocks, both, (), 0, hidden, (2 + is_gated) * width * hidden, 0),
    ]
    return ModelShape(terms, both, blocks, width, 2)


def _cross_attending(width: int, hidden: int, blocks: int) -> ModelShape:
    """The video attends to itself and then to the text, as in Wan."""
    video, heads, square = ("image",), width // 128, width**2
    terms = [
        LayerShape(blocks, video, video, heads, width, 2 * square, 2 * square),
        LayerShape(blocks, video, ("text",), heads, width, 2 * square, 0),
        LayerShape(blocks, video, (), 0, hidden, 2 * width * hidden, 0),
    ]
    return ModelShape(terms, video, blocks, width, 2, FROM_HIDDEN_STATE)


def _work(batch: int, image: int, text: int = 512) -> Work:
    return Work(batch, {"image": image, "text": text})


_WAN = _cross_attending(5120, 13824, 40)
WORKLOADS = {
    "Flux, 1024 x 1024": (_joint(3072, 24, 12288, 57), _work(1, 64 * 64)),
    "HunyuanVideo, 1280 x 720 x 129": (_joint(3072, 24, 12288, 60), _work(1, 33 * 45 * 80, 256)),
    "Step-Video, 992 x 544 x 204, with CFG": (_cross_attending(6144, 24576, 48), _work(2, 36 * 34 * 62, 320)),
    "Wan 14B, 832 x 480 x 33": (_WAN, _work(1, 9 * 30 * 52)),
    "Wan 14B, 1280 x 720 x 81, with CFG": (_WAN, _work(2, 21 * 45 * 80)),
    "MiniMax H3, 30,000 tokens": (_joint(5376, 56, 14336, 50, is_gated=True), _work(1, 30_000)),
}
FLUX, HUNYUAN, STEP_VIDEO, SMALL_WAN, WAN, MINIMAX = WORKLOADS


@dataclass(frozen=True)
class Report:
    name: str
    workload: str
    gpu: str
    fabric: Fabric
    speed_ups: dict[Split, float]


def _ulysses(*speed_ups: float) -> dict[Split, float]:
    """Label speed-ups as those of Ulysses on two, four and eight GPUs."""
    return {Split(ulysses=2 ** (at + 1)): each for at, each in enumerate(speed_ups)}


_NVLINK, _PCIE = FABRICS["nvlink"], FABRICS["pcie"]
# The RTX 2000 Ada has only eight PCIe lanes.
_NARROW = replace(_PCIE, link=_PCIE.link / 2, pair_link=_PCIE.pair_link / 2)
REPORTS = (
    Report("xDiT, HunyuanVideo, H100", HUNYUAN, "h100", _NVLINK, _ulysses(2.06, 3.70, 5.64)),
    Report("xDiT, HunyuanVideo, H20", HUNYUAN, "h20", _NVLINK, _ulysses(1.95, 3.77, 7.06)),
    Report("xDiT, Step-Video, H20", STEP_VIDEO, "h20", _NVLINK, _ulysses(1.98, 3.75, 7.10)),
    Report("xDiT, Flux compiled, H100", FLUX, "h100", _NVLINK, {Split(ring=2): 1.65, Split(ulysses=4): 2.64}),
    Report("cache-dit, Flux, L20", FLUX, "l20", _PCIE, _ulysses(1.71, 2.85)),
    Report("Raylight, Wan 14B, RTX 2000 Ada", SMALL_WAN, "rtx2000ada", _NARROW, _ulysses(1.78)),
    Report("Raylight, Flux, RTX 2000 Ada", FLUX, "rtx2000ada", _NARROW, _ulysses(1.76)),
    Report("ComfyUI's CFG split", WAN, "rtx4090", _PCIE, {Split(rows=2): 1.7}),
)
# Each rival's headline: its name, the assumed workload, GPU and link, and its speed-ups by the number of GPUs.
HEADLINES = (
    # It was measured on RTX PRO 5000s, for which the simulation has no rates.
    ("buqi-minimax-h3-multigpu", MINIMAX, "rtxpro6000", _PCIE, {2: 1.91}),
    ("Raylight", MINIMAX, "rtx3090", _NVLINK, {4: 3.0}),
    ("LightX2V", WAN, "h100", _NVLINK, {8: 6.9}),
    ("LightX2V", WAN, "rtx4090", _PCIE, {8: 4.3}),
    ("xDiT", HUNYUAN, "h20", _NVLINK, {2: 1.95, 4: 3.77, 8: 7.06}),
    ("SGLang diffusion", MINIMAX, "h100", _NVLINK, {2: 1.5, 4: 3.09, 8: 4.59}),
    ("Raylight", SMALL_WAN, "rtx2000ada", _NARROW, {2: 1.78}),
    ("cache-dit", FLUX, "l20", _PCIE, {2: 1.71, 4: 2.85}),
)
