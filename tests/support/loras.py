"""Seeded LoRAs of each kind that ComfyUI reads, for the tiny checkpoints."""

import json

import torch

from .models import RECORDED, seeded

RANK = 4
# Smoothing scales a layer's input, LoRA and all, so no plain file stands for both. These layers get only the first.
SMOOTHED = ("img_mlp.2", "ffn.2", "mlp.fc2", "ff.net.2")


def shapes(model):
    return json.loads((RECORDED / f"{model}.json").read_text())


def matrices(model):
    """Every linear layer, those outside the blocks too, with its rows and columns."""
    found = {key[: -len(".weight")]: shape for key, shape in shapes(model).items() if key.endswith(".weight")}
    return {layer: shape for layer, shape in found.items() if len(shape) == 2 and not layer.endswith(SMOOTHED)}


def factors(name, rows, columns, size=0.5):
    """`up` and `down`, whose product is about `size` times as large as the weight."""
    return seeded(f"{name} up", rows, RANK) * size / RANK**0.5, seeded(f"{name} down", RANK, columns) / columns**0.5


def _peft(name, rows, columns):
    return dict(zip(("lora_B.weight", "lora_A.weight"), factors(name, rows, columns), strict=True))


def _kohya(name, rows, columns):
    up, down = factors(name, rows, columns, 1.0)
    return {"lora_up.weight": up.half(), "lora_down.weight": down.half(), "alpha": torch.tensor(RANK / 2)}


def _dora(name, rows, columns):
    return _kohya(name, rows, columns) | {"dora_scale": 1 + 0.2 * seeded(name, rows, 1)}


def _dora_by_column(name, rows, columns):
    return _kohya(name, rows, columns) | {"dora_scale": (rows / columns) ** 0.5 * (1 + 0.2 * seeded(name, 1, columns))}


def _loha(name, rows, columns):
    tensors = *factors(name, rows, columns), *factors(f"{name} 2", rows, columns, columns**0.5)
    keys = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")
    return dict(zip(keys, tensors, strict=True)) | {"alpha": torch.tensor(3.0)}


def _lokr(name, rows, columns):
    return {"lokr_w1": seeded(name, 4, 2) * 0.4, "lokr_w2": seeded(name, rows // 4, columns // 2) / columns**0.5}


def _lokr_of_low_rank(name, rows, columns):
    up, down = factors(name, rows // 4, columns // 2)
    return {"lokr_w1": seeded(name, 4, 2), "lokr_w2_a": up, "lokr_w2_b": down, "alpha": torch.tensor(3.0)}


def _glora(name, rows, columns):
    tensors = *factors(name, columns, columns, 0.3), *factors(f"{name} b", rows, columns, 0.3)
    keys = ("a1.weight", "a2.weight", "b1.weight", "b2.weight")
    return dict(zip(keys, tensors, strict=True)) | {"alpha": torch.tensor(3.0)}


def _older_glora(name, rows, columns):
    newer = _glora(name, rows, columns)
    return {key.translate(str.maketrans("12", "21")): tensor for key, tensor in newer.items()}


def _oft(name, rows, columns):
    return {"oft_blocks": seeded(name, rows // 8, 8, 8) * 0.1, "alpha": torch.tensor(2.0)}


def _boft(name, rows, columns):
    blocks, rescale = seeded(name, 3, rows // 4, 4, 4) * 0.05, 1 + 0.1 * seeded(name, rows, 1)
    return {"oft_blocks": blocks, "rescale": rescale, "alpha": torch.tensor(0.0)}


def _diff(name, rows, columns):
    return {"diff": seeded(name, rows, columns) * 0.3 / columns**0.5, "diff_b": seeded(name, rows) * 0.1}


KINDS = {
    each.__name__[1:]: each
    for each in (
        *(_peft, _kohya, _dora, _dora_by_column, _loha, _lokr, _lokr_of_low_rank),
        *(_glora, _older_glora, _oft, _boft, _diff),
    )
}


def lora(model, kind="peft", variant="", only=""):
    tensors = {}
    for layer, (rows, columns) in matrices(model).items():
        if only in layer:
            prefix = f"lora_unet_{layer.replace('.', '_')}" if kind == "kohya" else f"diffusion_model.{layer}"
            made = KINDS[kind](f"{variant} {layer}", rows, columns)
            tensors |= {f"{prefix}.{key}": tensor for key, tensor in made.items()}
    return tensors


def on_small_weights(model):
    """Changes to norms, tables and convolutions, as Wan's distillation LoRAs have."""
    tensors = {}
    for number, (key, shape) in enumerate(shapes(model).items()):
        name = f"diffusion_model.{key.removesuffix('.weight')}"
        if key.endswith(".weight") and len(shape) == 1 and number % 2:
            tensors[f"{name}.set_weight"] = 1 + 0.2 * seeded(key, *shape)
        elif len(shape) == 5:
            up, down = factors(key, shape[0], shape[1] * 4)
            tensors[f"{name}.lora_up.weight"] = up.view(-1, RANK, 1, 1, 1)
            tensors[f"{name}.lora_down.weight"] = down.view(RANK, *shape[1:])
        elif len(shape) != 2 and not key.endswith("bias"):
            tensors[f"{name}.diff"] = 0.2 * seeded(key, *shape)
    return tensors


def flux_in_diffusers_names(kind="peft"):
    """These land on some rows of a fused layer, and one lands with its halves swapped."""
    layers = {
        "transformer_blocks.0.attn.to_k": (256, 256),
        "transformer_blocks.1.attn.add_v_proj": (256, 256),
        "single_transformer_blocks.0.attn.to_q": (256, 256),
        "single_transformer_blocks.0.attn.to_v": (256, 256),
        "single_transformer_blocks.1.proj_mlp": (1024, 256),
        "norm_out.linear": (512, 256),
    }
    return {
        f"transformer.{layer}.{key}": tensor
        for layer, shape in layers.items()
        for key, tensor in KINDS[kind](layer, *shape).items()
    }


def flux_control():
    """Like the Canny and Depth LoRAs, it widens the input layer to read a second latent."""
    up, down = factors("control", 256, 128, 1.0)
    return {
        "img_in.lora_A.weight": down,
        "img_in.lora_B.weight": up,
        "img_in.lora_B.bias": seeded("control", 256) * 0.1,
        "single_blocks.0.norm.key_norm.scale": 1 + 0.2 * seeded("control", 128),
    }
