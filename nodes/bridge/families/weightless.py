"""What the family engine makes of a file's header. Raises `InputError` for a model that it has no family for."""

import fnmatch
import logging
import re
from typing import Any, NamedTuple

import comfy.model_detection
import torch

from ....dist_backend.errors import name_some
from ....dist_backend.models.families import in_original_layout
from ....dist_backend.pool import ModelSpec
from ....dist_backend.weights.files import read_header
from ....dist_backend.weights.formats import require_known
from ....dist_backend.weights.header import Header, Weight
from ....dist_backend.weights.reader import read_tensor
from .. import compat
from ..files import precision
from .check import disagreement
from .forward_spec import ForwardSpec
from .forward_specs import FORWARD_SPECS

# By these weights' values ComfyUI decides whether Z-Image is safe in fp16.
_READ_TO_DETECT = "layers.*.ffn_norm1.weight"
_NOTES = ".comfy_attention.config"


class DetectedModel(NamedTuple):
    header: Header
    # The weights as meta tensors, and the config that ComfyUI detects from them.
    meta_weights: dict[str, torch.Tensor]
    model_config: Any
    forward_spec: ForwardSpec


class FamilyFile(NamedTuple):
    # ComfyUI's model, on the meta device.
    model: Any
    spec: ModelSpec
    forward_spec: ForwardSpec
    is_quantised: bool


def identify(path: str) -> DetectedModel:
    """Detect a file's model from its header. One that is not supported is refused by name."""
    header = in_original_layout(read_header(path))
    meta_weights = {name: _as_meta(weight) for name, weight in header.entries.items()}
    model_config = _detect(header, meta_weights)
    forward_spec = FORWARD_SPECS[type(model_config).__name__]
    if forward_spec.since:
        compat.require_version(forward_spec.since, type(model_config).__name__)
    if reason := disagreement(model_config, meta_weights):
        raise compat.refusal([reason])
    return DetectedModel(header, meta_weights, model_config, forward_spec)


def _as_meta(weight: Weight) -> torch.Tensor:
    """ComfyUI is shown a quantised weight as the matrix that it stands for."""
    is_plain = weight.format is None and weight.data.dtype.is_floating_point
    return torch.empty(weight.shape, dtype=weight.data.dtype if is_plain else torch.bfloat16, device="meta")


def build_weightless(path: str, weight_dtype: str = "default") -> FamilyFile:
    header, meta_weights, model_config, forward_spec = identify(path)
    storage = precision.set_dtypes(model_config, header, meta_weights, weight_dtype)
    model = model_config.get_model(meta_weights, "", device=torch.device("meta"))
    # Later versions of ComfyUI read the values of these notes, which only choose an attention kernel.
    _give_shapes(model, header, {name: each for name, each in meta_weights.items() if not name.endswith(_NOTES)})
    require_known(header.without(spare := _spare(model, meta_weights)))
    inner = model.diffusion_model
    if missing := [name for name in (*forward_spec.entry_points, *forward_spec.helpers) if not hasattr(inner, name)]:
        raise compat.moved([f"{type(inner).__name__}.{name}" for name in missing])
    fast = precision.fast_formats(header, weight_dtype)
    if "nvfp4" in fast and any(map(_scales_by_its_input, header.entries.values())):
        raise compat.refusal(["an nvfp4 layer with no input_scale, which takes its scale from all the tokens"])
    triton = header.is_quantised and precision.uses_triton()
    spec = ModelSpec(path, header.stamp, storage, model.get_dtype_inference(), fast, triton, spare=spare)
    return FamilyFile(model, spec, forward_spec, header.is_quantised)


def _scales_by_its_input(weight: Weight) -> bool:
    has_kernel = weight.format == "nvfp4" and not weight.options.get("full_precision_matrix_mult")
    return has_kernel and "input_scale" not in weight.scales


def _give_shapes(model: Any, header: Header, meta_weights: dict[str, torch.Tensor]) -> None:
    """Load the meta weights. LoRA loaders match their keys against the state dict, which may be empty until then."""
    layers = dict(model.diffusion_model.named_modules())
    for name, weight in header.entries.items():
        if weight.padding > 1 and isinstance(layer := layers.get(name.removesuffix(".weight")), torch.nn.Linear):
            meta_weights[name] = meta_weights[name][: layer.out_features, : layer.in_features]
    try:
        model.load_model_weights(meta_weights, "", assign=True)
    except RuntimeError as error:
        # Packed weights with no quantisation record also have the wrong shapes, and that has a better message.
        require_known(header)
        names = re.findall(r"size mismatch for (\S+):", str(error)) or [repr(error)]
        raise header.error(wrong_shapes(names)) from None


def wrong_shapes(names: list[str]) -> str:
    return f"has weights of the wrong shape for its model: {name_some(names)}. Use a complete file of it."


def _spare(model: Any, meta_weights: dict[str, torch.Tensor]) -> list[str]:
    """The file's tensors that ComfyUI's class has no use for. It has logged them, as it does for the stock loader."""
    own, renamed = model.diffusion_model.state_dict(), model.model_config.process_unet_state_dict(dict(meta_weights))
    used = {id(tensor) for name, tensor in renamed.items() if name in own}
    return [name for name, tensor in meta_weights.items() if id(tensor) not in used]


def _detect(header: Header, meta_weights: dict[str, torch.Tensor]) -> Any:
    meta_weights = meta_weights | {
        name: read_tensor(header.entries[name].data) for name in fnmatch.filter(meta_weights, _READ_TO_DETECT)
    }
    try:
        model_config = comfy.model_detection.model_config_from_unet(meta_weights, "", metadata=header.metadata)
    except Exception:
        # Some other families are detected from weights' values, which meta tensors lack.
        logging.debug("ComfyUI could not detect %s from its header.", header.path, exc_info=True)
        model_config = None
    if model_config is None:
        require_known(header)
        # An unreadable config in the header also stops detection, and has a better message.
        header.settings()
        raise header.error("is not a diffusion model that ComfyUI knows. Check the file, or update ComfyUI.")
    name = type(model_config).__name__
    variants = FORWARD_SPECS[name].not_with if name in FORWARD_SPECS else {}
    name = next((variant for key, variant in variants.items() if model_config.unet_config.get(key)), name)
    if name not in FORWARD_SPECS:
        raise compat.refusal([f"a {name} model, which has no family"])
    return model_config
