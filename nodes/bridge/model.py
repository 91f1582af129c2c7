"""Building ComfyUI's own model from a file's header alone, with its forward sent to the workers."""

import logging
import weakref
from dataclasses import replace
from typing import Any

import comfy.model_detection
import comfy.model_management as management
import comfy.utils
import torch

from ...dist_backend.config import ParallelConfig
from ...dist_backend.plan import make_plan
from ...dist_backend.pool import ModelSpec
from ...dist_backend.weights.header import Header, read_header
from . import host
from .crossing import CROSSINGS, Crossing, named_arguments
from .patcher import RemotePatcher
from .remote import RemoteModel, refusal

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SUPPORTED = "Wan 2.1 and 2.2, Flux.1, MiniMax H3 and LTX-2.3"


def load_weightless(path: str, config: ParallelConfig) -> RemotePatcher:
    if config.attention_kernel == "auto" and management.sage_attention_enabled():
        config = replace(config, attention_kernel="sage")
    plan = make_plan(config)
    header = read_header(path)
    outline = {
        name: torch.empty(entry.shape, dtype=_DTYPES.get(entry.dtype, torch.uint8), device="meta")
        for name, entry in header.entries.items()
    }
    model_config = _detect(header, outline)
    crossing = CROSSINGS[type(model_config).__name__]
    if crossing.since:
        host.require_version(crossing.since, type(model_config).__name__)
    parameters, device = comfy.utils.calculate_parameters(outline), management.get_torch_device()
    allowed = list(model_config.supported_inference_dtypes)
    storage = management.unet_dtype(
        model_params=parameters, supported_dtypes=allowed, weight_dtype=comfy.utils.weight_dtype(outline)
    )
    if storage not in (torch.float32, torch.bfloat16, torch.float16):
        raise refusal([f"weights in {storage}, which one of ComfyUI's --*-unet flags asks for,"])
    model_config.set_inference_dtype(storage, management.unet_manual_cast(storage, device, allowed))
    model = model_config.get_model(outline, "", device=torch.device("meta"))
    model.load_model_weights(outline, "", assign=True)
    model.device = management.unet_offload_device()
    # ComfyUI keeps this much free on its own GPU, where only one worker's share of the tokens will be.
    model.memory_usage_factor *= (str(device) in plan.devices) / len(plan.devices)

    inner = model.diffusion_model
    if missing := [
        name for name in ("_forward", *crossing.entry_points, *crossing.helpers) if not hasattr(inner, name)
    ]:
        raise host.moved([f"{type(inner).__name__}.{name}" for name in missing])
    model.parallel_dit = remote = RemoteModel(ModelSpec(path, header.stamp, storage, model.get_dtype_inference()), plan)
    model.parallel_dit_parameters = parameters
    weakref.finalize(model, remote.close).atexit = False
    _redirect(inner, crossing, remote)
    return RemotePatcher(model, load_device=device, offload_device=management.unet_offload_device())


def _detect(header: Header, outline: dict[str, torch.Tensor]) -> Any:
    try:
        model_config = comfy.model_detection.model_config_from_unet(outline, "", metadata=header.metadata)
    except Exception:
        # Some other families are detected from weights' values, which an outline lacks.
        logging.debug("ComfyUI could not detect %s from its header.", header.path, exc_info=True)
        model_config = None
    name = type(model_config).__name__
    if model_config is not None and name not in CROSSINGS:
        raise header.error(f"is a {name} model, and Parallel DiT supports only {_SUPPORTED}. Use the stock loader.")
    header.require_unquantised()
    if model_config is None:
        # An unreadable config in the header also stops detection, and has a better message.
        header.settings()
        raise header.error(
            f"is not a diffusion model that Parallel DiT knows: it supports {_SUPPORTED}, in their original layouts. "
            "Check the file, or use the stock loader."
        )
    return model_config


def _redirect(inner: Any, crossing: Crossing, remote: RemoteModel) -> None:
    """Replace `_forward` and not `forward`, so that stock wrappers such as EasyCache still run round it."""
    bind, weak_inner = named_arguments(inner._forward), weakref.proxy(inner)

    def forward(*args: Any, **kwargs: Any) -> Any:
        arguments = bind(*args, **kwargs)
        device = arguments["timestep"].device
        return remote.call("forward", *crossing.prepare(weak_inner, arguments), device)

    def entry_point(name: str) -> Any:
        return lambda text, **options: remote.call(name, {"text": text, **options}, {}, text.device)

    inner._forward = forward
    for name in crossing.entry_points:
        setattr(inner, name, entry_point(name))
