"""A use of every stock node that takes and returns a MODEL, on a tiny model where it has an effect.

A key is the node's class type. A second use of a node has a remark after a comma.
"""

from dataclasses import replace

import torch

from .. import loras
from ..cases import CASES
from ..folders import z_image_in_diffusers_names
from ..models import seeded
from ..nodes import ALWAYS, NAG, ROPE, SKIP, picture
from .inputs import (
    hypernetwork_file,
    linked,
    lllite_file,
    lora_file,
    model_patch,
    other_model,
    other_stock_model,
    pixels,
    resized,
    speech,
    vae,
    value,
)
from .record import Use

WAN, FLUX, LTX, PIXART = "wan_t2v", "flux_dev", "ltx23_i2v", "pixart_sigma"
FLUX_BATCH = replace(CASES[FLUX], shapes=((3, 16, 9, 14),))
# Stock ComfyUI fails under some nodes when a call holds both prompts.
NO_CFG = {"cfg": 1.0}
# Two levels and a middle block, which is where most nodes for U-Nets act.
UNET = resized(
    "SD15",
    latent=(1, 4, 12, 16),
    num_res_blocks=[1, 1],
    channel_mult=[1, 2],
    transformer_depth=[1, 0],
    transformer_depth_output=[1, 1, 0, 0],
    transformer_depth_middle=1,
)


def on_unet(inputs=None):
    return Use(UNET, inputs or {})


SCHEDULES = {
    "ModelSamplingDiscrete": Use(PIXART, {"sampling": "v_prediction"}),
    "ModelSamplingContinuousEDM": Use(PIXART),
    "ModelSamplingContinuousV": Use(PIXART),
    "ModelSamplingStableCascade": Use(PIXART),
    "ModelSamplingSD3": Use(WAN),
    "ModelSamplingAuraFlow": Use("z_image"),
    "ModelSamplingFlux": Use(FLUX, {"max_shift": 2.0}),
    "ModelSamplingLTXV": Use(LTX),
    "ModelNoiseScale": Use(WAN, {"noise_scale": 1.5}),
    "MiniMaxH3SigmaShift": Use("minimax_t2v", {"shift_video": 7.0, "shift_audio": 2.0}),
    "DifferentialDiffusion": Use(replace(CASES[FLUX], mask=[seeded("mask", 1, 1, 9, 14).sigmoid()])),
}

GUIDANCE = {
    "APG": Use(WAN, {"momentum": 0.3}),
    "CFGNorm": Use(FLUX),
    "CFGOverride": Use(WAN, {"cfg": 1.0, "start_percent": 0.3}),
    "CFGZeroStar": Use(WAN),
    "Epsilon Scaling": Use(PIXART, {"scaling_factor": 1.2}),
    "FreSca": Use(FLUX, {"freq_cutoff": 2}),
    "LatentApplyOperationCFG": Use(FLUX, {"operation": linked("LatentOperationTonemapReinhard")}),
    "Mahiro": Use(FLUX),
    "PerpNeg": Use(FLUX, {"empty_conditioning": linked("ConditioningZeroOut", conditioning=lambda f: f.negative)}),
    "RenormCFG": Use("z_image"),
    "RescaleCFG": Use(PIXART),
    "TCFG": Use(FLUX),
    "TemporalScoreRescaling": Use(WAN, {"tsr_k": 0.5}),
    "VideoLinearCFGGuidance": Use(FLUX_BATCH),
    "VideoTriangleCFGGuidance": Use(FLUX_BATCH),
    "NAGuidance": Use(FLUX, NAG),
    "NAGuidance, Wan": Use(WAN, NAG, has_effect=False),
    "PerturbedAttentionGuidance": on_unet(),
    "PerturbedAttentionGuidance, Flux": Use(FLUX, has_effect=False),
    "SelfAttentionGuidance": on_unet(),
    "SkipLayerGuidanceDiT": Use(WAN, SKIP),
    "SkipLayerGuidanceDiTSimple": Use(FLUX, SKIP),
    "SkipLayerGuidanceDiTSimple, VACE's first block": Use("wan_vace", SKIP),
    "SkipLayerGuidanceSD3": Use("sd35", ALWAYS | {"layers": "1"}),
    "LTXVSpatioTemporalGuidance": Use(LTX, {"blocks": "1"}),
    "LTXVModalityGuidance": Use(LTX),
    "LTXVReferenceAudio": Use(
        LTX,
        {
            "reference_audio": value({"waveform": seeded("voice", 1, 1, 3 * 128), "sample_rate": 44100}),
            "audio_vae": linked("TestAudioVae"),
        },
    ),
}

LORA = {"lora_name": lora_file(WAN)}
TRAINED = {"lora": lambda flow: value(loras.lora(WAN))(flow)}
WEIGHTS = {
    "LoraLoader": Use(WAN, LORA | {"clip": value(None)}),
    "LoraLoaderModelOnly": Use(WAN, LORA),
    "LoraLoaderBypass": Use(WAN, LORA | {"clip": value(None)}),
    "LoraLoaderBypassModelOnly": Use(FLUX, {"lora_name": lora_file(FLUX)}),
    "LoraLoaderBypassModelOnly, LoKr": Use(WAN, {"lora_name": lora_file(WAN, "lokr")}),
    "LoraModelLoader": Use(WAN, TRAINED),
    "LoraModelLoader, bypass": Use(WAN, TRAINED | {"bypass": True}),
    # These go by the names of the layers, and LTX has a U-Net's.
    "UNetSelfAttentionMultiply": Use(LTX, {"v": 1.5, "out": 0.5}),
    "UNetCrossAttentionMultiply": Use(LTX, {"v": 1.5, "out": 0.5}),
    "UNetTemporalAttentionMultiply": Use(LTX, {"self_structural": 0.5, "cross_structural": 1.5}),
}


def merge(model, *parts):
    """Each of these parts takes another share from the second model."""
    ratios = {part: 0.3 + 0.2 * index for index, part in enumerate(parts)}
    return Use(model, {"model2": other_model} | ratios)


DIFFERENCE = linked("ModelMergeSubtract", model1=other_model, model2=lambda flow: flow.model, multiplier=0.3)
MERGES = {
    "ModelMergeSimple": merge(WAN, "ratio"),
    "ModelMergeSimple, stock second": Use(WAN, {"model2": other_stock_model, "ratio": 0.7}),
    "ModelMergeSimple, stock first": Use(
        WAN, {"model1": other_stock_model, "model2": lambda flow: flow.model, "ratio": 0.7}, is_parallel=False
    ),
    "ModelMergeBlocks": merge(FLUX, "input"),
    "ModelMergeSubtract": Use(WAN, {"model2": other_model}),
    "ModelMergeAdd": Use(WAN, {"model2": DIFFERENCE}),
    "ModelMergeSD1": merge(UNET, "input_blocks.1.", "middle_block.1."),
    "ModelMergeSD2": merge(UNET, "input_blocks.1.", "middle_block.1."),
    "ModelMergeSDXL": merge(UNET, "input_blocks.1", "middle_block.1"),
    "ModelMergeSD3_2B": merge("sd35", "x_embedder.", "joint_blocks.1."),
    "ModelMergeSD35_Large": merge("sd35", "context_embedder.", "joint_blocks.0."),
    "ModelMergeAuraflow": merge("AuraFlow", "double_layers.0.", "single_layers.1."),
    "ModelMergeFlux1": merge(FLUX, "double_blocks.0.", "single_blocks.1."),
    "ModelMergeMochiPreview": merge("GenmoMochi", "t5_yproj.", "blocks.1."),
    "ModelMergeLTXV": merge("ltx_video_t2v", "patchify_proj.", "transformer_blocks.1."),
    "ModelMergeCosmos7B": merge("CosmosT2V", "x_embedder.", "blocks.block0."),
    "ModelMergeCosmos14B": merge("CosmosT2V", "t_embedder.", "blocks.block1."),
    "ModelMergeCosmosPredict2_2B": merge("CosmosT2IPredict2", "x_embedder.", "blocks.0."),
    "ModelMergeCosmosPredict2_14B": merge("CosmosT2IPredict2", "t_embedder.", "blocks.1."),
    "ModelMergeWAN2_1": merge(WAN, "patch_embedding.", "blocks.1."),
    "ModelMergeQwenImage": merge("qwen_edit_2511", "img_in.", "transformer_blocks.1."),
    "ModelMergeKrea2": merge("krea2", "first.", "blocks.1."),
}


def sample_frame_by_frame(flow):
    links = {"model": flow.model, "positive": flow.positive, "negative": flow.negative, "latent_image": flow.latent}
    sampler = flow.add("SamplerARVideo", num_frame_per_block=2)
    sigmas = linked("BasicScheduler", model=flow.model, steps=2)(flow)
    flow.latent = linked("SamplerCustom", **links, sampler=sampler, sigmas=sigmas, cfg=1.0)(flow)


def speaker(side):
    return value(torch.eye(2)[side].repeat_interleave(40).expand(1, 80, 80))


Z_CONTROL = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "ffn_dim_multiplier": 1.5, "n_control_layers": 2}
Z_CONTROL |= {"refiner_control": True, "additional_in_dim": 17}
UNI3C = {"conv_out_dim": 256, "dim": 96, "ffn_dim": 96, "num_heads": 2, "num_layers": 2}
UNI3C |= {"time_embed_dim": 256, "out_proj_dim": 256, "mid_channels": 16}
USO = {"siglip_token_nums": 9, "style_token_nums": 2, "siglip_token_dims": 32, "hidden_size": 256}
STYLE = {"all_hidden_states": seeded("style", 1, 20, 9, 32), "penultimate_hidden_states": seeded("last", 1, 9, 32)}
VIDEO_SIZE = {"vae": vae("wan21"), "width": 80, "height": 80, "length": 17, "start_image": picture}
# InfiniteTalk's attention has 40 heads at any width.
TALKING_WAN = resized("WAN21_I2V", dim=240)
TALK = VIDEO_SIZE | {
    "mode": "single_speaker",
    "model_patch": model_patch("multitalk", {"intermediate_dim": 16, "in_dim": 240, "out_dim": 32, "num_layers": 2}),
    "audio_encoder_output_1": speech("first"),
}
SECOND_SPEAKER = {"mode": "two_speakers", "mode.audio_encoder_output_2": speech("second")}
SECOND_SPEAKER |= {"mode.mask_1": speaker(0), "mode.mask_2": speaker(1)}
CONTROLS = {
    "QwenImageDiffsynthControlnet": Use(
        "qwen_edit_2511",
        {"model_patch": model_patch("qwen", {"num_layers": 2, "dim": 256}), "vae": vae("wan21"), "image": picture},
    ),
    "ZImageFunControlnet": Use(
        replace(CASES["z_image"], model="z_image_deep"),
        {
            "model_patch": model_patch("z_image", Z_CONTROL, z_image_in_diffusers_names),
            "vae": vae("flux"),
            "image": picture,
            "inpaint_image": picture,
            "mask": speaker(0),
        },
    ),
    "WanUni3CControlnetApply": Use(
        WAN,
        {"model_patch": model_patch("uni3c", UNI3C), "vae": vae("wan21"), "render_video": pixels(3, 40, 56)},
        is_parallel=False,
    ),
    "USOStyleReference": Use(
        FLUX,
        {"model_patch": model_patch("uso", USO), "clip_vision_output": linked("TestObject", attributes=value(STYLE))},
        NO_CFG,
    ),
    "AnimaLLLiteApply": Use("Anima", {"model_patch": linked("ModelPatchLoader", name=lllite_file), "image": picture}),
    "SUPIRApply": Use(
        FLUX,
        {"model_patch": model_patch("supir", {}), "vae": vae("flux"), "image": pixels(1, 72, 112), "restore_cfg": 0.5},
    ),
    "WanInfiniteTalkToVideo": Use(TALKING_WAN, TALK, NO_CFG),
    "WanInfiniteTalkToVideo, two speakers": Use(TALKING_WAN, TALK | SECOND_SPEAKER, NO_CFG),
    "ARVideoI2V": Use("WAN21_CausalAR_T2V", VIDEO_SIZE, sample_frame_by_frame, is_parallel=False),
}

CACHE = ALWAYS | {"reuse_threshold": 3.0}
CACHES_AND_WINDOWS = {
    "EasyCache": Use(WAN, CACHE, {"steps": 6}),
    "LazyCache": Use(WAN, CACHE, {"steps": 6}),
    "FluxKVCache": Use("flux2_references", sampling=NO_CFG | {"steps": 3}),
    "WanAnimate2Cache": Use("WAN_Animate2", sampling={"steps": 3}, has_effect=False),
    "ContextWindowsManual": Use(WAN, {"context_length": 3, "context_overlap": 1, "dim": 2}),
    "WanContextWindowsManual": Use("wan21_i2v", {"context_length": 9, "context_overlap": 4}),
    "LTXVContextWindows": Use(LTX, {"context_length": 17, "context_overlap": 8}),
}

OTHERS = {
    "ScaleROPE": Use(WAN, ROPE),
    "ChromaRadianceOptions": Use("ChromaRadiance", {"nerf_tile_size": 32, "force_sequential_txt_ids": True}),
    "HiDreamO1PatchSeamSmoothing": Use("HiDreamO1", ALWAYS),
    "TripoSplatSamplingPreview": Use("TripoSplat", {"vae": linked("TestSplatVae")}, has_effect=False),
    "ModelAttentionBackend": Use(WAN, has_effect=False),
    "ModelComputeDtype": Use(FLUX, {"dtype": "fp32"}, has_effect=False),
    # Two orders of rounding to bf16 differ by about as much as each does from fp32.
    "ModelComputeDtype, bf16": Use(FLUX, {"dtype": "bf16"}, tolerance=0.1),
    # On a CPU this backend traces the model and generates no code.
    "TorchCompileModel": Use(WAN, {"backend": "cudagraphs"}, has_effect=False),
    "TorchCompileModel, Inductor": Use(WAN, {"backend": "inductor"}, has_effect=False),
    "MultiGPU_WorkUnits": Use(WAN, has_effect=False),
    "SelectModelDevice": Use(WAN, {"device": "cpu"}, has_effect=False, is_parallel=False),
    "wanBlockSwap": Use(WAN, has_effect=False),
    "FreeU": on_unet(),
    "FreeU_V2": on_unet(),
    "HyperTile": on_unet({"tile_size": 32, "swap_size": 1}),
    "HypernetworkLoader": on_unet({"hypernetwork_name": hypernetwork_file}),
    "PatchModelAddDownscale": on_unet({"block_number": 1}),
    "PatchModelAddDownscale, Flux": Use(FLUX, has_effect=False),
    "TomePatchModel": on_unet(),
}

USES = SCHEDULES | GUIDANCE | WEIGHTS | MERGES | CONTROLS | CACHES_AND_WINDOWS | OTHERS
