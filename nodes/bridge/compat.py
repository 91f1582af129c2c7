"""Checks for the ComfyUI internals that the bridge uses, so that an update that moves one gives a clear message."""

import logging
import pkgutil

from ...dist_backend.errors import InputError
from ...dist_backend.utils.requirements import require_all

SUPPORTED = "0.27 to 0.33"

_PATCHER_METHODS = (
    "add_wrapper add_wrapper_with_key cleanup detach get_free_memory get_key_patches loaded_size "
    "model_patches_models model_size model_state_dict partially_load partially_unload patch_model pre_run "
    "get_clone_model_override get_combined_hook_patches inject_model is_dynamic patch_hooks "
    "patch_weight_to_device prepare_state "
    "remove_wrappers_with_key state_dict_for_saving unpatch_model"
)
_RELIED_ON = {
    "comfy.cli_args": "PerformanceFeature",
    "comfy.ldm.modules.attention": "get_attn_precision wrap_attn",
    "comfy.controlnet": "ControlBase.control_merge ControlNet",
    "comfy.float": "stochastic_rounding",
    "comfy.lora": "calculate_shape calculate_weight",
    "comfy.model_base": "BaseModel.get_dtype_inference BaseModel.load_model_weights",
    "comfy.model_management": "LoadedModel.model_load current_loaded_models free_memory get_torch_device "
    "get_all_torch_devices get_free_memory lora_compute_dtype minimum_inference_memory module_size "
    "reset_cast_buffers soft_empty_cache throw_exception_if_processing_interrupted unet_manual_cast "
    "PINNED_MEMORY unet_inital_load_device unload_model_and_clones vae_device",
    "comfy.model_patcher": "CoreModelPatcher LowVramPatch"
    + "".join(f" ModelPatcher.{each}" for each in _PATCHER_METHODS.split()),
    "comfy.ops": "cast_bias_weight fp8_ops uncast_bias_weight",
    "comfy.quant_ops": "QuantizedTensor",
    "comfy.sampler_helpers": "estimate_memory",
    "comfy.samplers": "CFGGuider.outer_sample",
    "comfy.sd": "load_checkpoint_guess_config load_checkpoint_guess_config_model_only "
    "load_diffusion_model_state_dict load_state_dict_guess_config "
    "CLIP.encode_from_tokens VAE.decode_tiled VAE.encode_tiled",
    "comfy.utils": "PROGRESS_BAR_HOOK string_to_seed",
    "execution": "CacheEntry PromptExecutor.execute get_input_data get_output_data",
}


def _moved(names: list[str]) -> InputError:
    return InputError(
        f"This ComfyUI lacks {', '.join(names)}, which Parallel DiT relies on. "
        f"Update Parallel DiT, use ComfyUI {SUPPORTED}, or use the stock loader."
    )


def require_supported() -> None:
    missing = []
    for module, names in _RELIED_ON.items():
        for name in names.split():
            try:
                pkgutil.resolve_name(f"{module}:{name}")
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    if missing:
        raise _moved(missing)
    require_all()


def warn_if_unsupported() -> None:
    try:
        require_supported()
    except InputError as error:
        logging.warning("%s", error)
