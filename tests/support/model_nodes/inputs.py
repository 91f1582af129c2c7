"""Files and links for the inputs of stock nodes. Those that take `flow` add what they need to that workflow."""

import json
from dataclasses import replace

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .. import loras, vaes
from ..architectures import ARCHITECTURES
from ..models import seeded, weight
from ..nodes import loader
from ..workflow import Workflow
from .record import defaults


def resized(name, latent=None, **changes):
    """One of `ARCHITECTURES` with other sizes, for `Use.model`."""

    architecture = ARCHITECTURES[name]

    def workflow(server, config):
        sizes, file = architecture.config | changes, f"resized_{name}.safetensors"
        if not (server.models / file).exists():
            description = {"class": name, "config": sizes, "blocks_kept": {}, "prefix": "", "extra_weights": {}}
            header = {"config": json.dumps({"transformer": sizes})}
            server.ask(
                "TestWriteArchitecture", description=json.dumps(description), metadata=json.dumps(header), file=file
            )
        return Workflow(server, replace(architecture, latent=latent or architecture.latent), config, file)

    return workflow


def linked(class_type, **inputs):
    def add(flow):
        given = {name: each(flow) if callable(each) else each for name, each in inputs.items()}
        return flow.add(class_type, **(defaults(flow.server, class_type) | given))

    return add


def value(contents):
    return lambda flow: flow.add("TestValue", name=flow.server.upload(contents))


def vae(kind):
    return lambda flow: flow.add("VAELoader", vae_name=vaes.write(flow.server, kind))


def pixels(frames, height, width):
    return value(seeded("pixels", frames, height, width, 3).sigmoid())


def model_patch(kind, config, names=lambda tensors: tensors):
    return lambda flow: [loader(flow, kind, config, names), 0]


def lora_file(model, kind="peft"):
    return lambda flow: flow.server.lora_file(loras.lora(model, kind))


def other_file(flow):
    """The name of a model like the workflow's, with other weights."""
    source = flow.server.models / flow.nodes[flow.model[0]]["inputs"]["unet_name"]
    path = source.with_name(f"other_{source.name}")
    if not path.exists():
        with safe_open(source, "pt") as file:
            save_file({name: each.roll(1) for name, each in load_file(source).items()}, path, file.metadata())
    return path.name


def other_model(flow):
    return flow.load(other_file(flow))


def other_stock_model(flow):
    return flow.add("UNETLoader", unet_name=other_file(flow), weight_dtype="default")


def hypernetwork_file(flow):
    layers = [{"0.weight": weight(f"{part} weight", (768, 768)), "0.bias": torch.zeros(768)} for part in "kv"]
    (folder := flow.server.folder / "models" / "hypernetworks").mkdir(exist_ok=True)
    torch.save({768: layers}, folder / "tiny.pt")
    return "tiny.pt"


def lllite_file(flow):
    """Anima's ControlNet-LLLite, on every kind of layer that it can change."""
    width, own = ARCHITECTURES["Anima"].config["model_channels"], 16
    encoder = {"conv1": (8, 3, 4, 4), "conv2": (8, 8, 3, 3), "conv3": (own, 8, 4, 4), "proj": (own, own, 1, 1)}
    encoder |= {"norm1": (8,), "norm2": (8,), "norm3": (own,), "out_norm": (own,)}
    adapter = {"down": (own, width), "mid": (own, 2 * own), "cond_to_film": (2 * own, own), "up": (width, own)}
    layers, shapes = {f"lllite_conditioning1.{name}": shape for name, shape in encoder.items()}, {}
    for target in ("0_self_attn_q_proj", "0_self_attn_v_proj", "1_cross_attn_q_proj", "1_mlp_layer1"):
        layers |= {f"lllite_dit_blocks_{target}.{name}": shape for name, shape in adapter.items()}
        shapes[f"lllite_dit_blocks_{target}.depth_embed"] = (own,)
    for layer, shape in layers.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    path = flow.server.folder / "models" / "model_patches" / "lllite.safetensors"
    if not path.exists():
        save_file({name: weight(name, shape) for name, shape in shapes.items()}, path)
    return path.name


def speech(name):
    """What wav2vec2 makes of a second of audio."""
    return value({"encoded_audio_all_layers": list(seeded(name, 13, 1, 50, 768))})
