"""One call of the stock model for each case, with its result, so that parity can be checked without ComfyUI."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from comfyui_parallel_dit.dist_backend.protocol.codec import map_leaves

from .cases import TOLERANCE
from .models import RECORDED

MARK = "tensor:"


def save(name, recording):
    tensors = {}

    def extract(value):
        if not isinstance(value, torch.Tensor):
            return value
        tensors[key := f"{MARK}{len(tensors)}"] = value.contiguous().clone()
        return key

    tree = map_leaves(extract, recording)
    save_file(tensors, RECORDED / f"{name}.safetensors", {"tree": json.dumps(tree)})


def load(name):
    with safe_open(RECORDED / f"{name}.safetensors", "pt") as file:
        return map_leaves(
            lambda value: file.get_tensor(value).clone() if str(value).startswith(MARK) else value,
            json.loads(file.metadata()["tree"]),
        )


def differences(new, old, path=""):
    """Where two recordings differ by more than rounding."""
    if isinstance(old, dict) and new.keys() == old.keys():
        return [found for key in old for found in differences(new[key], old[key], f"{path}/{key}")]
    if isinstance(old, list) and len(new) == len(old):
        return [found for i, each in enumerate(old) for found in differences(new[i], each, f"{path}/{i}")]
    if torch.is_tensor(old):
        same = new.shape == old.shape and (new - old).abs().max() <= TOLERANCE * old.abs().max()
        return [] if same else [path]
    return [] if new == old else [path]


def replay(pool, model, plan, recording):
    return pool.call(model, plan, inputs_of(pool, model, plan, recording))


def inputs_of(pool, model, plan, recording):
    """The recorded call, in the model's dtype as ComfyUI would make it."""

    def cast(tree):
        return map_leaves(
            lambda value: (
                value.to(model.compute_dtype) if torch.is_tensor(value) and value.is_floating_point() else value
            ),
            tree,
        )

    stay_fp32 = ("timestep", "positions", "given", "guide_places", "next_sigma")
    inputs = {name: value if name in stay_fp32 else cast(value) for name, value in recording["inputs"].items()}
    if recording["texts"]:
        rows = [pool.call(model, plan, cast(text), entry="preprocess_text_embeds") for text in recording["texts"]]
        inputs["context"] = torch.cat(rows)
    return inputs
