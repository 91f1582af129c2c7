"""Tiny files under the names that the example workflows and some stock templates ask for."""

import io
import json

import torch
from safetensors.torch import save_file

from . import loras, vaes
from .models import weight, write_model
from .quantised import write_quantised

WAN = "wan2.2_t2v_{}_noise_14B_fp8_scaled.safetensors"
WAN_LORA = "wan2.2_t2v_lightx2v_4steps_lora_v1.1_{}_noise.safetensors"


def _t5(width, words):
    layer, sizes = "encoder.block.0.layer", {"d_model": width, "d_ff": 16, "d_kv": 8, "num_heads": 2}
    shapes = {
        "shared.weight": (words, width),
        "encoder.final_layer_norm.weight": (width,),
        **{f"{layer}.{at}.layer_norm.weight": (width,) for at in (0, 1)},
        **{f"{layer}.0.SelfAttention.{name}.weight": (16, width) for name in "qkv"},
        **{f"{layer}.1.DenseReluDense.wi_{at}.weight": (16, width) for at in (0, 1)},
        **{f"{layer}.{name}.weight": (width, 16) for name in ("0.SelfAttention.o", "1.DenseReluDense.wo")},
        f"{layer}.0.SelfAttention.relative_attention_bias.weight": (32, 2),
        # By this ComfyUI knows T5-XXL.
        "encoder.block.23.layer.1.DenseReluDense.wi_1.weight": (10240, 1),
    }
    return shapes, sizes | {"num_layers": 1, "vocab_size": words}


def _clip(width):
    layer = "text_model.encoder.layers.0"
    linears = [*(f"{layer}.self_attn.{name}_proj" for name in ("q", "k", "v", "out")), f"{layer}.mlp.fc1"]
    linears += [f"{layer}.mlp.fc2"]
    norms = [f"{layer}.layer_norm1", f"{layer}.layer_norm2", "text_model.final_layer_norm"]
    shapes = {
        "text_model.embeddings.token_embedding.weight": (49408, width),
        "text_model.embeddings.position_embedding.weight": (77, width),
        **{f"{name}.weight": (width, width) for name in (*linears, "text_projection")},
        **{f"{name}.weight": (width,) for name in norms},
        **{f"{name}.bias": (width,) for name in (*linears, *norms)},
        # By this ComfyUI knows CLIP-L.
        "text_model.encoder.layers.1.mlp.fc1.weight": (1,),
    }
    return shapes, {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2, "num_hidden_layers": 1}


def _letters():
    """A SentencePiece model, as Wan's text encoder carries one."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over a lazy dog"]),
        model_writer=model,
        model_type="char",
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    return {"spiece_model": torch.tensor(list(model.getvalue()), dtype=torch.uint8)}


def write_deep_encoder(server, layers, hidden=256):
    """Wan's text encoder, with 12 MB in each layer. Returns the file's name."""
    shapes, sizes = _t5(4096, 64)
    first = {name: shape for name, shape in shapes.items() if ".block.0." in name}
    first = {
        name: tuple(hidden if "Dense" in name and side == 16 else side for side in shape)
        for name, shape in first.items()
    }
    for at in range(layers):
        shapes |= {name.replace(".block.0.", f".block.{at}."): shape for name, shape in first.items()}
    tensors = {key: weight(key, shape) / (4 if key.endswith(".q.weight") else 1) for key, shape in shapes.items()}
    header = {"narrowed": json.dumps({"umt5xxl_model_config": sizes | {"num_layers": layers, "d_ff": hidden}})}
    save_file(
        tensors | _letters(),
        server.folder / "models" / "text_encoders" / (name := f"umt5_{layers}.safetensors"),
        header,
    )
    return name


def write_lora(server, name, layers, shape):
    sizes = {"lora_up": (shape[0], 4), "lora_down": (4, shape[1])}
    tensors = {(key := f"{each}.{part}.weight"): weight(key, size) for each in layers for part, size in sizes.items()}
    save_file(tensors, server.folder / "models" / "loras" / name)


def write(server):
    models = server.folder / "models"
    if (models / "vae" / "ae.safetensors").exists():
        return
    for file, name, (shapes, sizes), more in (
        ("umt5_xxl_fp8_e4m3fn_scaled", "umt5xxl_model_config", _t5(4096, 64), _letters()),
        ("t5xxl_fp16", "t5xxl_model_config", _t5(64, 32128), {}),
        ("clip_l", "model_config", _clip(32), {}),
    ):
        tensors = {key: weight(key, shape).half() for key, shape in shapes.items()} | more
        header = {"narrowed": json.dumps({name: sizes})}
        save_file(tensors, models / "text_encoders" / f"{file}.safetensors", header)
    for noise in ("high", "low"):
        write_quantised("wan_t2v", "legacy_fp8", server.models / WAN.format(noise))
        save_file(loras.lora("wan_t2v", variant=noise), models / "loras" / WAN_LORA.format(noise))
    write_quantised("wan_t2v", "legacy_fp8", server.models / "wan2.1_t2v_14B_fp8_scaled.safetensors")
    for model, file in (("flux_dev", "flux1-dev"), ("flux_schnell", "flux1-schnell")):
        write_model(model, server.models / f"{file}.safetensors")
    for kind, file in (("wan21", "wan_2.1_vae"), ("flux", "ae")):
        (models / "vae" / f"{file}.safetensors").hardlink_to(models / "vae" / vaes.write(server, kind))
