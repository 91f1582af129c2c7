"""The loaders of other packs that ours can replace, and when it does just the same."""

import re
from collections.abc import Mapping
from typing import Any

from .forecast import Forecast, acting_on, file_name
from .graph import Node

_WEIGHT_DTYPES = ("default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2")
# Each one's inputs in order, with the only value of each that ours can match. None is for those that ours has too.
_SETTINGS: dict[str, dict[str, Any]] = {
    "UnetLoaderGGUF": {"unet_name": None},
    "UnetLoaderGGUFAdvanced": {
        "unet_name": None,
        "dequant_dtype": "default",
        "patch_dtype": "default",
        "patch_on_device": False,
    },
    "DiffusionModelLoaderKJ": {
        "model_name": None,
        "weight_dtype": None,
        "compute_dtype": "default",
        "patch_cublaslinear": False,
        "sage_attention": "disabled",
        "enable_fp16_accumulation": False,
    },
}
# ComfyUI-GGUF adds LoRAs and patches in a way of its own, so its loader is replaced only where these alone follow it.
_PLAIN = re.compile(
    r"KSampler(Advanced)?|SamplerCustom|(Basic|CFG|DualCFG)Guider|(Basic|BetaSampling)Scheduler|CFGNorm|CFGZeroStar"
    r"|ModelSampling(SD3|AuraFlow|Flux|LTXV)|DifferentialDiffusion|ParallelDiT\w+"
)


def replacement(nodes: Mapping[str, Node], at: str, forecast: Forecast) -> tuple[str, str] | None:
    """The file and the `weight_dtype` with which our loader does what this one does, if it certainly does."""
    node = nodes[at]
    # In a subgraph, the instance may set a widget by a name that our loader lacks.
    if node.kind not in _SETTINGS or node.inputs or node.path or not isinstance(node.widgets, list):
        return None
    settings, named = _SETTINGS[node.kind], node.saved.get("inputs")
    values = named if isinstance(named, dict) else dict(zip(settings, node.widgets, strict=False))
    if len(node.widgets) > len(settings) or any(
        values.get(key, v) != v for key, v in settings.items() if v is not None
    ):
        return None
    file, weight_dtype = values.get(next(iter(settings))), values.get("weight_dtype", "default")
    if not isinstance(file, str) or weight_dtype not in _WEIGHT_DTYPES:
        return None
    if file.lower().endswith(".gguf"):
        is_plain = all(_PLAIN.fullmatch(nodes[each].kind) for each in acting_on(nodes, at))
        if not (forecast.is_from_header and not forecast.reason and is_plain and "GGUF" in node.kind):
            return None
    return file, weight_dtype


def former_values(kind: str, file: str | None, weight_dtype: object) -> dict[str, Any] | None:
    """Our loader's values under the names that its former kind has, unless that cannot load the file."""
    if kind not in _SETTINGS or file is None or file_name(file).lower().endswith(".gguf") != ("GGUF" in kind):
        return None
    shared = (name for name, value in _SETTINGS[kind].items() if value is None)
    return dict(zip(shared, (file, weight_dtype), strict=False))
