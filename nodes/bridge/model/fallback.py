"""Running a model as stock ComfyUI does, in this process, when the workers cannot."""

import functools
import math
from typing import Any

import comfy.model_management as management
import comfy.ops
import torch

from ....dist_backend.errors import InputError, name_size, name_some
from ....dist_backend.planning.config import memory_limit
from ....dist_backend.planning.plan import Plan
from ....dist_backend.weights.header import file_error
from ...native.stock_layer import StockLayer, dtypes_of, layers_of
from ..remote import POOL
from ..ways import STOCK, WAYS, Way, explain, running_node

# The key of our wrapper of `prepare_sampling`.
WRAPPER = "parallel_dit"


def require_stock_allowed(way: Way, plan: Plan, is_strict: bool, model_bytes: int) -> None:
    device = management.get_torch_device()
    room = min(management.get_total_memory(device), memory_limit(str(device), 0))
    if is_strict:
        remedy = "Remove that, or turn off strict on the config to run the model as stock, on one device."
    elif plan.fsdp * plan.tensor * plan.stages > 1 and model_bytes > room:
        remedy = (
            f"Nor can it run as stock: it takes {name_size(model_bytes)} and one device has {name_size(room)}. "
            "Remove that, or use the stock loader, which offloads the model."
        )
    else:
        return
    raise InputError(f"The model cannot run on the workers. {explain(way)} {remedy}")


def require_fitting_weights(patcher: Any, name: str, failure: RuntimeError) -> None:
    """Explain stock's failure, if the file is its cause. Dynamic VRAM loads a matrix of any shape into a layer."""
    misfits = [
        f"{path}.weight"
        for path, layer in patcher.model.diffusion_model.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and f"diffusion_model.{path}.weight" not in patcher.patches
        and type(layer.weight) is torch.nn.Parameter
        and layer.weight.shape != (layer.out_features, layer.in_features)
    ]
    if misfits and not isinstance(failure, torch.OutOfMemoryError):
        problem = f"has weights of the wrong shape for its model: {name_some(misfits)}. Use a complete file of it."
        raise file_error(name, problem) from failure


def vacate_workers(way: Way) -> None:
    WAYS.report(way)
    POOL.vacate(math.inf)


def page_in_patched_layers(patcher: Any) -> None:
    """Dynamic VRAM uses a patched weight once before it rounds it. This is that use, so that every step is alike."""
    for name, module in layers_of(patcher.model) if patcher.is_dynamic() and patcher.patches else ():
        layer = StockLayer(name, module, patcher.patches, is_dynamic=True)
        if any(map(layer.patches_on, layer.paged_keys)):
            dtype = layer.likely_compute_dtype(*dtypes_of(patcher))
            cast = comfy.ops.cast_bias_weight(module, None, dtype, patcher.load_device, dtype, offloadable=True)
            comfy.ops.uncast_bias_weight(module, *cast)


def always_stock(patcher: Any, reason: str, plan: Plan, is_strict: bool) -> Any:
    """The stock MODEL, which says at each sampling why it is one."""
    way = Way(STOCK, reason, running_node())
    require_stock_allowed(way, plan, is_strict, patcher.model_size())
    patcher = patcher.clone()
    patcher.remove_wrappers_with_key("prepare_sampling", WRAPPER)
    patcher.add_wrapper_with_key("prepare_sampling", WRAPPER, functools.partial(_prepare_sampling, way))
    return patcher


def _prepare_sampling(way: Way, executor: Any, *args: Any, **kwargs: Any) -> Any:
    WAYS.begin_run()
    vacate_workers(way)
    return executor(*args, **kwargs)
