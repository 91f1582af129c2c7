"""Building ComfyUI's own model from a file's header alone, with its forward sent to the workers."""

import fnmatch
import logging
import re
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_detection
import comfy.model_management as management
import torch

from ...dist_backend.config import ParallelConfig
from ...dist_backend.config_data import default_config
from ...dist_backend.errors import InputError, name_some
from ...dist_backend.families import in_original_layout
from ...dist_backend.pool import ModelSpec
from ...dist_backend.protocol.values import map_leaves
from ...dist_backend.weights.files import read_header
from ...dist_backend.weights.formats import require_known
from ...dist_backend.weights.header import Header, Weight
from ...dist_backend.weights.reader import read_tensor
from . import host, lora, precision
from .crossing import Crossing, forward_name, named_arguments
from .crossings import CROSSINGS
from .devices import plan_in_comfyui
from .direct_patches import DirectPatches
from .patcher import RemotePatcher
from .remote import RemoteModel

# By these weights' values ComfyUI decides whether Z-Image is safe in fp16.
_READ_TO_DETECT = "layers.*.ffn_norm1.weight"


class Identity(NamedTuple):
    header: Header
    # The weights as meta tensors, and what ComfyUI makes of them.
    outline: dict[str, torch.Tensor]
    model_config: Any
    crossing: Crossing


def identify(path: str) -> Identity:
    """Refuses a model that is not supported, by name."""
    header = in_original_layout(read_header(path))
    outline = {name: _as_meta(weight) for name, weight in header.entries.items()}
    model_config = _detect(header, outline)
    crossing = CROSSINGS[type(model_config).__name__]
    if crossing.since:
        host.require_version(crossing.since, type(model_config).__name__)
    return Identity(header, outline, model_config, crossing)


def _as_meta(weight: Weight) -> torch.Tensor:
    """ComfyUI is shown a quantised weight as the matrix that it stands for."""
    is_plain = weight.format is None and weight.data.dtype.is_floating_point
    return torch.empty(weight.shape, dtype=weight.data.dtype if is_plain else torch.bfloat16, device="meta")


def load_weightless(path: str, config: ParallelConfig | None, weight_dtype: str = "default") -> RemotePatcher:
    config = config or default_config()
    if config.attention_kernel == "auto" and management.sage_attention_enabled():
        config = replace(config, attention_kernel="sage")
    plan = plan_in_comfyui(config)
    header, outline, model_config, crossing = identify(path)
    storage = precision.set_dtypes(model_config, header, outline, weight_dtype)
    model = model_config.get_model(outline, "", device=torch.device("meta"))
    _give_shapes(model, header, dict(outline))
    require_known(header.without(spare := _spare(model, outline)))
    model.device = management.unet_offload_device()
    # The activations are on the workers, and the pool makes room for them.
    model.memory_usage_factor = 0

    inner = model.diffusion_model
    if missing := [name for name in (*crossing.entry_points, *crossing.helpers) if not hasattr(inner, name)]:
        raise host.moved([f"{type(inner).__name__}.{name}" for name in missing])
    fast = precision.fast_formats(header, weight_dtype)
    triton = header.is_quantised and precision.uses_triton()
    spec = ModelSpec(path, header.stamp, storage, model.get_dtype_inference(), fast, triton, spare=spare)
    model.parallel_dit = remote = RemoteModel(spec, plan, lora.patchable(inner))
    weakref.finalize(model, remote.close).atexit = False
    _redirect(inner, crossing, remote)
    return RemotePatcher(model, management.get_torch_device(), management.unet_offload_device())


def _give_shapes(model: Any, header: Header, outline: dict[str, torch.Tensor]) -> None:
    """LoRA loaders match their keys against the model's state dict, which may be empty until something is loaded."""
    layers = dict(model.diffusion_model.named_modules())
    for name, weight in header.entries.items():
        if weight.padding > 1 and isinstance(layer := layers.get(name.removesuffix(".weight")), torch.nn.Linear):
            outline[name] = outline[name][: layer.out_features, : layer.in_features]
    try:
        model.load_model_weights(outline, "", assign=True)
    except RuntimeError as error:
        # Packed weights with no mark have other shapes too.
        require_known(header)
        names = re.findall(r"size mismatch for (\S+):", str(error)) or [repr(error)]
        raise header.error(
            f"has weights of the wrong shape for its model: {name_some(names)}. Use a complete file of it."
        ) from None


def _spare(model: Any, outline: dict[str, torch.Tensor]) -> list[str]:
    """The file's tensors that ComfyUI's class has no use for. It has logged them, as it does for the stock loader."""
    own, renamed = model.diffusion_model.state_dict(), model.model_config.process_unet_state_dict(dict(outline))
    used = {id(tensor) for name, tensor in renamed.items() if name in own}
    return [name for name, tensor in outline.items() if id(tensor) not in used]


def _detect(header: Header, outline: dict[str, torch.Tensor]) -> Any:
    outline = outline | {
        name: read_tensor(header.entries[name].data) for name in fnmatch.filter(outline, _READ_TO_DETECT)
    }
    try:
        model_config = comfy.model_detection.model_config_from_unet(outline, "", metadata=header.metadata)
    except Exception:
        # Some other families are detected from weights' values, which an outline lacks.
        logging.debug("ComfyUI could not detect %s from its header.", header.path, exc_info=True)
        model_config = None
    name = type(model_config).__name__
    if name in CROSSINGS:
        name = next(
            (other for key, other in CROSSINGS[name].not_with.items() if model_config.unet_config.get(key)), name
        )
    if model_config is not None and name not in CROSSINGS:
        raise header.error(f"is a {name} model, which Parallel DiT does not support. Use the stock loader.")
    if model_config is None:
        require_known(header)
        # An unreadable config in the header also stops detection, and has a better message.
        header.settings()
        raise header.error("is not a diffusion model that Parallel DiT knows. Check the file, or use the stock loader.")
    return model_config


def _redirect(inner: Any, crossing: Crossing, remote: RemoteModel) -> None:
    bind, weak_inner = named_arguments(getattr(inner, forward_name(inner))), weakref.proxy(inner)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if found := list(direct_patches.find()):
            raise InputError(
                f"A node has changed the diffusion model itself: {name_some(found, 2)}. Parallel DiT does not support "
                "that yet. Load this model with the stock loader, or remove the node and use Free model and node cache."
            )
        arguments = bind(*args, **kwargs)
        result = remote.forward(*crossing.prepare(weak_inner, arguments), arguments.get("transformer_options", {}))
        return map_leaves(lambda tensor: tensor.to(arguments["timestep"].device), result)

    def entry_point(name: str) -> Any:
        return lambda text, **options: remote.call(name, {"text": text, **options}).to(text.device)

    setattr(inner, forward_name(inner), forward)
    for name in crossing.entry_points:
        setattr(inner, name, entry_point(name))
    direct_patches = DirectPatches(weak_inner)
