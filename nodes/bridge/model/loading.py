"""Making a parallel MODEL, from a file or from another loader's MODEL."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ....dist_backend.errors import InputError
from ....dist_backend.planning.config import ParallelConfig
from ....dist_backend.planning.config_json import default_config
from ....dist_backend.planning.plan import Plan
from ....dist_backend.pool import ModelSpec
from ....dist_backend.pool.plain_client import PlainClient
from ....dist_backend.weights.files import file_stamp
from ...native.client import EngineClient
from ...native.host import own_settings
from ...native.plain_data import KINDS
from ...workflows.forecast import PICKLES
from ..devices import plan_in_comfyui
from ..files import precision
from ..files.mapped_weights import MappedWeights, is_single_safetensors, load_mapped
from ..remote import POOL
from .engine_model import EngineModel
from .fallback import always_stock
from .model_code import ModelCode
from .patcher import ParallelPatcher, make_parallel
from .plain_model import PlainModel, never_crosses
from .router import Loaded, Router

_HOST = torch.device("cpu")
_UNET_MODULES = ("comfy.ldm.modules.diffusionmodules.openaimodel", "comfy.ldm.cascade.")
_UNET = "a U-Net, whose convolutions cannot be shared out by token"


def _plan(config: ParallelConfig) -> Plan:
    if config.attention_kernel == "auto" and management.sage_attention_enabled():
        config = replace(config, attention_kernel="sage")
    return plan_in_comfyui(config)


def load_model(
    path: str, config: ParallelConfig | None, weight_dtype: str = "default", as_stock: Callable[[], Any] | None = None
) -> Any:
    """`as_stock` loads the MODEL as the node's stock counterpart does, for a model that stays in this process."""
    options = precision.stock_options(weight_dtype)
    as_stock = as_stock or (lambda: comfy.sd.load_diffusion_model(path, model_options=options))
    return _load(path, config or default_config(), weight_dtype, as_stock, comfy.model_patcher.CoreModelPatcher)


def _load(path: str, config: ParallelConfig, weight_dtype: str, as_stock: Callable[[], Any], stock_class: type) -> Any:
    plan, device = _plan(config), management.get_torch_device()
    if path.lower().endswith(PICKLES):
        return always_stock(as_stock(), "a pickled file, which the workers never open", plan, config.strict)
    is_dynamic = stock_class(torch.nn.Module(), device, _HOST).is_dynamic()
    options = precision.stock_options(weight_dtype)
    if _is_unet(model := load_mapped(path, options, is_dynamic)):
        return always_stock(as_stock(), _UNET, plan, config.strict)
    inner, model.device = model.diffusion_model, _HOST
    code, weights = ModelCode(inner), MappedWeights(inner, is_dynamic)
    spec = ModelSpec(path, file_stamp(path), model.get_dtype(), model.get_dtype_inference())
    engine: EngineModel
    if _takes_only_plain_data(plan):
        settings = "comfyui model", KINDS, own_settings(), not config.strict
        engine = PlainModel(
            inner, code, PlainClient(POOL, spec, type(model).__name__, plan, *settings), weights, options
        )
    else:
        engine = _mirrored(model, code, spec, plan, config)
    patcher = stock_class(model, device, _HOST)
    if is_single_safetensors(path):
        patcher.cached_patcher_init = comfy.sd.load_diffusion_model, (path, options)
    # Only the first load can need `as_stock`, which may hold on to a whole checkpoint.
    load_static = functools.partial(_load, path, config, weight_dtype, _never, ModelPatcher)
    return make_parallel(patcher, Router(inner, engine, Loaded(plan, config.strict, weights, load_static)))


def _never() -> NoReturn:
    raise InputError("The model's file changed on disk after the loader read it. Queue the prompt again.")


def apply(patcher: Any, config: ParallelConfig | None) -> Any:
    """Another loader's MODEL, on the workers. A MODEL that is already ours is left as it is."""
    if isinstance(patcher, ParallelPatcher):
        if config is not None and _plan(config) != patcher.router.loaded.plan:
            raise InputError("This MODEL is already parallel, with another config. Give the config to its loader.")
        return patcher
    config = config or default_config()
    plan, model = _plan(config), patcher.model
    if not isinstance(getattr(model, "diffusion_model", None), torch.nn.Module):
        return always_stock(patcher, "a MODEL with no diffusion model of the usual kind", plan, config.strict)
    if _is_unet(model):
        return always_stock(patcher, _UNET, plan, config.strict)
    if patcher.is_dynamic() and type(patcher).load is not comfy.model_patcher.CoreModelPatcher.load:
        return always_stock(patcher, "a MODEL that pages its weights in by code of its own", plan, config.strict)
    if _takes_only_plain_data(plan):
        return always_stock(patcher, f"a model from another loader, which {never_crosses(plan)}", plan, config.strict)
    inner, ours = model.diffusion_model, patcher.clone()
    # Under --highvram, the weights would otherwise stay on ComfyUI's GPU beside the worker's.
    ours.offload_device = _HOST

    def load_static() -> Any:
        return apply(patcher.clone(disable_dynamic=True), config)

    spec = ModelSpec(type(model).__name__, "", model.get_dtype(), model.get_dtype_inference())
    engine = _mirrored(model, ModelCode(inner), spec, plan, config)
    return make_parallel(ours, Router(inner, engine, Loaded(plan, config.strict, None, load_static)))


def _takes_only_plain_data(plan: Plan) -> bool:
    return bool(plan.machines) or management.get_torch_device().type != torch.device(plan.devices[0]).type


def _mirrored(model: Any, code: ModelCode, spec: ModelSpec, plan: Plan, config: ParallelConfig) -> EngineModel:
    client = EngineClient(POOL, spec, type(model).__name__, plan, may_decline=not config.strict)
    return EngineModel(model.diffusion_model, code, client)


def _is_unet(model: Any) -> bool:
    return any(each.__module__.startswith(_UNET_MODULES) for each in type(model.diffusion_model).__mro__)
