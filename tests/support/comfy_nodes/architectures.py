"""Nodes that write a tiny seeded checkpoint for any of ComfyUI's model classes, and that ask about those classes."""

import json
import math
import os
import re
import zlib

import comfy.latent_formats
import comfy.model_detection
import comfy.supported_models
import folder_paths
import torch
from safetensors.torch import save_file

from .registry import node, put, with_all_weights

# A file with more values than this holds them in bf16.
MOST_IN_FP32 = 2_000_000
QUERY_OR_KEY = re.compile(r"norm_(added_)?[qk]|[qk]_(rms_)?norm|(query|key)_norm|ln_[qk]|to_[qk]\.1\.")


def model_config_of(description):
    model_config = getattr(comfy.supported_models, description["class"])(description["config"])
    # Some classes put their full sizes over those that they are given.
    fixed = model_config.unet_config.keys() & description["config"].keys()
    model_config.unet_config |= {key: description["config"][key] for key in fixed}
    if description["blocks_kept"]:
        model_config.get_model = with_fewer_blocks(model_config.get_model, description["blocks_kept"])
    return model_config


def with_fewer_blocks(get_model, blocks_kept):
    def build(*args, **kwargs):
        model = get_model(*args, **kwargs)
        for path, count in blocks_kept.items():
            del model.diffusion_model.get_submodule(path)[count:]
        return model

    return build


def detect(weights, prefix, *args, metadata=None, stock=comfy.model_detection.model_config_from_unet, **kwargs):
    """Like the `narrowed` entry of a header, but also for classes that have no `image_model` or that fix sizes."""
    found = stock(weights, prefix, *args, metadata=metadata, **kwargs)
    if "architecture" not in (metadata or {}):
        return found
    narrow = model_config_of(json.loads(metadata["architecture"]))
    if found is None:
        # ComfyUI knows these U-Nets only at their full depth.
        return narrow if f"{prefix}input_blocks.0.0.weight" in weights else None
    assert isinstance(narrow, type(found)) or isinstance(found, type(narrow)), f"detected as {type(found).__name__}"
    narrow.quant_config = found.quant_config
    return narrow


comfy.model_detection.model_config_from_unet = detect


def seeded_weight(name, shape):
    """Scaled so that attention is far from uniform and no gate is shut: otherwise a wrong split goes unseen."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    last = name.rpartition(".")[2]
    if last == "inv_freq":
        return 100 ** -(torch.arange(shape[0]) / shape[0])
    if last in ("bias", "beta"):
        return noise * 0.1
    if last in ("scale", "lin"):
        # Krea 2 adds 1 to its gains.
        return noise * 0.2 + 0.4 * ("qknorm" in name)
    if "motion_encoder" in name:
        # It scales its own weights, and its blur is fixed.
        taps = torch.tensor([1, 3, 3, 1]) / 8
        return taps.outer(taps) if last == "kernel" else noise
    if len(shape) == 1 or last == "gamma":
        return noise * 0.1 + (1.4 if QUERY_OR_KEY.search(name) else 1)
    if last != "weight":
        return noise * 0.3
    return noise / math.sqrt(math.prod(shape[1:]))


@node({"description": "STRING", "metadata": "STRING", "file": "STRING", "name": "STRING"}, is_output=True)
def TestWriteArchitecture(description, metadata, file, name):
    description = json.loads(description)
    extras = {key: seeded_weight(key, shape) for key, shape in description["extra_weights"].items()}
    model_config = model_config_of(description)
    model_config.set_inference_dtype(torch.float32, None)
    with with_all_weights():
        model = model_config.get_model(dict(extras), "").diffusion_model
    tables = {f"{path}.weight" for path, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    layout = model.state_dict()
    is_small = sum(each.numel() for each in layout.values()) <= MOST_IN_FP32
    dtype = torch.float32 if is_small or description.get("needs_fp32") else torch.bfloat16
    tensors = {}
    for key, value in layout.items():
        if value.is_floating_point():
            gain = math.sqrt(value.shape[1]) if key in tables else 1
            value = (seeded_weight(key, value.shape) * gain).to(dtype)
        tensors[description["prefix"] + key] = value.contiguous()
    path = os.path.join(folder_paths.models_dir, "diffusion_models", file)
    save_file(tensors | extras, path, json.loads(metadata) or None)
    return put(name, None)


@node({"model": "MODEL", "name": "STRING"}, is_output=True)
def TestClassOf(model, name):
    return put(name, type(model.model.model_config).__name__)


@node({"name": "STRING"}, is_output=True)
def TestSupportedModels(name):
    """What each of ComfyUI's model classes is. Detectors and depth estimators have no latent format."""

    def sort_of(model_class):
        if model_class.latent_format is comfy.latent_formats.LatentFormat:
            return "no denoiser"
        is_unet = model_class.unet_config.keys() & {"use_temporal_attention", "stable_cascade_stage"}
        return "unet" if is_unet else "transformer"

    return put(name, {each.__name__: sort_of(each) for each in comfy.supported_models.models})
