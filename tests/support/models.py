"""Tiny seeded checkpoints in the layouts of the real files.

The names and shapes in `recorded/*.json` come from ComfyUI's own classes. `tests/record.py` writes them.
"""

import json
import math
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

from comfyui_parallel_dit.dist_backend.weights.header import Header, Stored, Weight

from .catalogue import MODELS

RECORDED = Path(__file__).parents[1] / "recorded"


def seeded(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def weight(name, shape):
    """Scaled so that attention is far from uniform: with the usual small weights, a wrong split goes unseen."""
    noise = seeded(name, *shape)
    if name.endswith("inv_freq"):
        return 1 / (3 + noise.abs()) ** torch.arange(shape[0])
    if name.endswith("bias"):
        return noise * 0.1
    if name.endswith((".scale", ".lin")):
        # Krea 2 adds 1 to its gains.
        return noise * 0.2 + 0.4 * ("qknorm" in name)
    if "motion_encoder" in name:
        # It scales its own weights, and its blur is fixed.
        taps = torch.tensor([1, 3, 3, 1]) / 8
        return taps.outer(taps) if name.endswith("kernel") else noise
    if len(shape) == 1:
        parts = ("norm_q", "norm_k", "q_norm", "k_norm", "query_", "key_", "ln_q", "ln_k")
        is_query_or_key = any(part in name for part in parts)
        return noise * 0.1 + (1.4 if is_query_or_key else 1)
    return noise / math.sqrt(math.prod(shape[1:])) if name.endswith("weight") else noise * 0.3


def vae_weight(name, shape):
    if name.endswith("gamma"):
        return seeded(name, *shape) * 0.1 + 1
    # So that few pixels are clamped, which would hide an error.
    return weight(name, shape) * (0.3 if name.startswith(("decoder.conv_out", "decoder.head")) else 1)


def weights(name, variant=""):
    """The model's tensors by their names in its file. Another `variant` has other values."""
    model, tensors = MODELS[name], {}
    for key, shape in (json.loads((RECORDED / f"{name}.json").read_text()) | (model.extras or {})).items():
        in_file = key.replace("_norm.weight", f"_norm.{model.gain}")
        tensors[model.prefix + in_file] = weight(variant + key, shape).to(model.dtype)
    return tensors


def metadata(model):
    header = {"config": json.dumps({"transformer": model.settings})} if model.settings else {}
    return header | ({"narrowed": description(model)} if model.narrowed else {})


def description(model):
    """What the tests' nodes build ComfyUI's class from."""
    return json.dumps([model.narrowed, model.config])


def write_model(name, path, tensors=None):
    save_file(weights(name) if tensors is None else tensors, path, metadata(MODELS[name]) or None)
    return path


def write_deep_wan(path, blocks=30):
    """About 100 MB, which is more than an allocator's rounding."""
    tensors = weights("wan_t2v")
    block = {name.removeprefix("blocks.0."): each.shape for name, each in tensors.items() if "blocks.0." in name}
    for number in range(2, blocks):
        tensors |= {(name := f"blocks.{number}.{key}"): weight(name, shape) for key, shape in block.items()}
    return write_model("wan_t2v", path, tensors)


def header_of(shapes, metadata=None):
    """The header of a file that need not exist."""
    entries = {name: Weight.plain(Stored(torch.float32, tuple(shape))) for name, shape in shapes.items()}
    return Header("model.safetensors", "", entries, metadata or {})
