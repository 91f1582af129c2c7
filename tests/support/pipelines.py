"""Tiny pipeline folders, as diffusers saves the real ones, and what plain diffusers makes with them."""

import functools
import string

import diffusers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from .models import seeded, vae_weight, weight

PROMPTS = ["a red fox", "two boats on a quiet lake"]
COMMON = {"prompt": PROMPTS, "num_inference_steps": 3, "max_sequence_length": 28}
VIDEO = COMMON | {"height": 48, "width": 80, "num_frames": 5, "negative_prompt": ["dull", "dark"]}
# By folder. The token counts are odd, so that they do not divide.
CALLS = {
    "pixart": COMMON | {"height": 80, "width": 112, "negative_prompt": ["dull"] * 2, "use_resolution_binning": False},
    "sigma": COMMON | {"height": 112, "width": 80, "use_resolution_binning": False},
    "flux": COMMON | {"height": 48, "width": 112, "guidance_scale": 2.0},
    "wan": VIDEO,
    "wan22": VIDEO,
    # diffusers finds the picture's tokens by counting back from this length.
    "wan_i2v": VIDEO | {"max_sequence_length": 512, "prompt": PROMPTS[:1], "negative_prompt": ["dull"]},
    "wan_5b": VIDEO | {"height": 96, "width": 160},
    "qwen": COMMON | {"height": 80, "width": 112, "negative_prompt": ["dull", "dark night"], "true_cfg_scale": 2.0},
    "z_image": COMMON | {"height": 80, "width": 112, "negative_prompt": ["dull"] * 2, "guidance_scale": 2.0},
    "sd3": COMMON | {"height": 80, "width": 112, "negative_prompt": ["dull"] * 2},
    "hunyuan": VIDEO | {"true_cfg_scale": 2.0},
    "cogvideox": VIDEO,
    "ltx": VIDEO | {"height": 96, "width": 160, "num_frames": 9},
}
WIDTH, RANK = 32, 4
SMALL = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}


def _seeded(model, salt="", make=weight):
    model.load_state_dict(
        {name: make(name, each.shape).roll(len(salt), 0) for name, each in model.state_dict().items()}
    )
    return model.eval()


def _tokenizer():
    words = ["<pad>", "</s>", "<unk>", *string.ascii_lowercase, " "]
    letters = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", model_max_length=28, chat_template="{{ messages[0].content }}"
    )


def _text(family="T5"):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32, d_model=WIDTH, d_kv=8, d_ff=48, num_layers=1, num_heads=2
    )
    return getattr(transformers, f"{family}EncoderModel")(config).eval()


def _picture_vae(channels, **more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": (32, 64, 128, 128), "layers_per_block": 2, "sample_size": 64}
    return _seeded(diffusers.AutoencoderKL(latent_channels=channels, **blocks, **sizes, **more), make=vae_weight)


def _pixart(kind, text=None, **sizes):
    tokenizer, encoder = text or (_tokenizer(), _text())
    transformer = diffusers.PixArtTransformer2DModel(
        attention_head_dim=6, num_layers=2, cross_attention_dim=96, caption_channels=encoder.config.d_model, **sizes
    )
    return kind(tokenizer, encoder, _picture_vae(4), _seeded(transformer), diffusers.DPMSolverMultistepScheduler())


def _clip(kind=transformers.CLIPTextModel):
    config = transformers.CLIPTextConfig(vocab_size=32, bos_token_id=0, eos_token_id=2, projection_dim=WIDTH, **SMALL)
    return kind(config).eval()


def _flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "joint_attention_dim": WIDTH}
    transformer = _seeded(diffusers.FluxTransformer2DModel(**sizes, pooled_projection_dim=WIDTH, guidance_embeds=True))
    vae = _picture_vae(16, use_quant_conv=False, use_post_quant_conv=False, shift_factor=0.1, scaling_factor=0.4)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, vae, _clip(), _tokenizer(), _text(), _tokenizer(), transformer)


def wan_transformer(salt="", **more):
    sizes = {"num_attention_heads": 2, "ffn_dim": 128, "num_layers": 2, "text_dim": WIDTH}
    return _seeded(diffusers.WanTransformer3DModel(**sizes, **more), salt)


def _wan(kind, transformer, vae_sizes=(), **more):
    vae = _seeded(diffusers.AutoencoderKLWan(base_dim=8, **dict(vae_sizes)), make=vae_weight)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    parts = {"tokenizer": _tokenizer(), "text_encoder": _text("UMT5"), "vae": vae, "scheduler": scheduler}
    return kind(transformer=transformer, **parts, **more)


def _wan_i2v():
    eyes = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=32, patch_size=16, **SMALL)).eval()
    transformer = wan_transformer(in_channels=36, image_dim=WIDTH, added_kv_proj_dim=256)
    processor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    return _wan(diffusers.WanImageToVideoPipeline, transformer, image_encoder=eyes, image_processor=processor)


def _wan_5b():
    vae = {"z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
    vae |= {"scale_factor_spatial": 16, "latents_mean": [0.1] * 48, "latents_std": [1.5] * 48}
    transformer = wan_transformer(in_channels=48, out_channels=48)
    return _wan(diffusers.WanImageToVideoPipeline, transformer, vae, expand_timesteps=True)


def _qwen():
    rope = {"mrope_section": [2, 2, 4], "rope_type": "default"}
    text = SMALL | {
        "vocab_size": 32,
        "num_key_value_heads": 2,
        "rope_scaling": rope,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    eyes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=eyes)
    )
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 3, "axes_dims_rope": (8, 4, 4)}
    transformer = _seeded(diffusers.QwenImageTransformer2DModel(**sizes, joint_attention_dim=WIDTH))
    vae = _seeded(diffusers.AutoencoderKLQwenImage(base_dim=8), make=vae_weight)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.QwenImagePipeline(scheduler, vae, encoder.eval(), _tokenizer(), transformer)


def _z_image():
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=32, num_key_value_heads=2, **SMALL))
    sizes = {"dim": 96, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [16, 8, 8]}
    transformer = _seeded(diffusers.ZImageTransformer2DModel(**sizes, cap_feat_dim=WIDTH))
    vae, scheduler = _picture_vae(16, shift_factor=0.1), diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.ZImagePipeline(scheduler, vae, encoder.eval(), _tokenizer(), transformer)


def _sd3():
    sizes = {"num_layers": 3, "attention_head_dim": 16, "num_attention_heads": 3, "caption_projection_dim": 48}
    sizes |= {"joint_attention_dim": WIDTH, "pooled_projection_dim": 2 * WIDTH, "pos_embed_max_size": 16}
    transformer = _seeded(diffusers.SD3Transformer2DModel(**sizes, dual_attention_layers=(0,), qk_norm="rms_norm"))
    text = [part for _ in range(2) for part in (_clip(transformers.CLIPTextModelWithProjection), _tokenizer())]
    vae, scheduler = _picture_vae(16, shift_factor=0.1), diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *text, _text(), _tokenizer())


def _hunyuan():
    encoder = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=32, **SMALL | {"num_hidden_layers": 3}))
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "rope_axes_dim": (8, 4, 4), "text_embed_dim": WIDTH}
    depths = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    transformer = _seeded(diffusers.HunyuanVideoTransformer3DModel(**sizes, **depths, pooled_projection_dim=WIDTH))
    vae = _seeded(diffusers.AutoencoderKLHunyuanVideo(**NARROW_VAE), make=vae_weight)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.HunyuanVideoPipeline(
        encoder.eval(), _tokenizer(), transformer, vae, scheduler, _clip(), _tokenizer()
    )


def _cogvideox():
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2, "time_embed_dim": 16}
    sizes |= {"text_embed_dim": WIDTH, "max_text_seq_length": 28, "use_rotary_positional_embeddings": True}
    transformer = _seeded(diffusers.CogVideoXTransformer3DModel(**sizes))
    vae = _seeded(diffusers.AutoencoderKLCogVideoX(**NARROW_VAE), make=vae_weight)
    return diffusers.CogVideoXPipeline(_tokenizer(), _text(), vae, transformer, diffusers.CogVideoXDDIMScheduler())


def _ltx():
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "cross_attention_dim": 48, "num_layers": 2}
    transformer = _seeded(diffusers.LTXVideoTransformer3DModel(**sizes, caption_channels=WIDTH))
    halves = {"block_out_channels": (16,) * 4, "layers_per_block": (1,) * 5}
    halves |= {f"decoder_{name}": each for name, each in halves.items()}
    vae = _seeded(diffusers.AutoencoderKLLTXVideo(**halves), make=vae_weight)
    return diffusers.LTXPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, _text(), _tokenizer(), transformer)


NARROW_VAE = {"block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "norm_num_groups": 4}
BUILDERS = {
    "qwen": _qwen,
    "z_image": _z_image,
    "sd3": _sd3,
    "hunyuan": _hunyuan,
    "cogvideox": _cogvideox,
    "ltx": _ltx,
    "pixart": functools.partial(_pixart, diffusers.PixArtAlphaPipeline),
    "sigma": lambda: _pixart(diffusers.PixArtSigmaPipeline, sample_size=32, interpolation_scale=0.5),
    "flux": _flux,
    "wan": lambda: _wan(diffusers.WanPipeline, wan_transformer()),
    "wan22": lambda: _wan(
        diffusers.WanPipeline, wan_transformer(), transformer_2=wan_transformer("2"), boundary_ratio=0.8
    ),
    "wan_i2v": _wan_i2v,
    "wan_5b": _wan_5b,
}


def _with(pipeline, **parts):
    return type(pipeline)(**pipeline.components | {name: _seeded(part) for name, part in parts.items()})


def _small_pixart(**changes):
    sizes = {"num_attention_heads": 3, "attention_head_dim": 8, "cross_attention_dim": 24, "sample_size": 8}
    transformer = diffusers.PixArtTransformer2DModel(**sizes, num_layers=2, caption_channels=WIDTH, **changes)
    return _with(BUILDERS["sigma"](), transformer=transformer, vae=diffusers.AutoencoderKL())


def _small_flux():
    sizes = {"in_channels": 4, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    transformer = diffusers.FluxTransformer2DModel(
        **sizes, num_layers=1, num_single_layers=1, joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1)
    return _with(_flux(), transformer=transformer, vae=vae)


def _small_wan():
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1] * 4, num_res_blocks=1)
    return _with(BUILDERS["wan"](), transformer=wan_transformer(attention_head_dim=12), vae=vae)


# Folders whose configs are like no published model's.
BUILDERS |= {
    "small_pixart": _small_pixart,
    "gated_pixart": lambda: _small_pixart(activation_fn="geglu"),
    "small_flux": _small_flux,
    "small_wan": _small_wan,
}


def write(name, folder, **options):
    torch.manual_seed(0)
    BUILDERS[name](**options).save_pretrained(folder)
    return folder


def picture(path):
    Image.fromarray((seeded("picture", 48, 80, 3).sigmoid() * 255).byte().numpy()).save(path)
    return path


def write_lora(path, weight, down_key, up_key, **more):
    """For one layer. Returns the product of its factors."""
    down, up = seeded(f"{path.name} down", RANK, weight.shape[1]), seeded(f"{path.name} up", len(weight), RANK) / 8
    save_file({down_key: down, up_key: up} | {key: torch.tensor(value) for key, value in more.items()}, path)
    return up @ down


def flags(name, **changes):
    """In xDiT's spelling. A change to None leaves the flag out."""
    words = []
    for key, value in (CALLS[name] | changes).items():
        if key == "use_resolution_binning":
            words += ["--no_use_resolution_binning"] * (not value)
        elif value is not None:
            words += [f"--{key}", *map(str, [] if value is True else value if isinstance(value, list) else [value])]
    return words


def load(folder, kind=diffusers.DiffusionPipeline):
    return kind.from_pretrained(folder)


def call(pipeline, name, seed=42, output_type="pt", **changes):
    arguments = CALLS[name] | changes
    arguments |= {"image": Image.open(arguments["image"])} if "image" in arguments else {}
    return pipeline(**arguments, generator=torch.Generator().manual_seed(seed), output_type=output_type)[0]


def plain(name, folder, **changes):
    return call(load(folder), name, **changes)


def results(folder):
    return torch.stack([tensor for path in sorted(folder.glob("*.safetensors")) for tensor in load_file(path).values()])
