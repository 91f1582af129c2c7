"""Making a parallel MODEL, from a file or from another loader's MODEL."""

import functools
from typing import Any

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
from ...workflows.forecast import is_pickled
from ..devices import plan_in_comfyui
from ..files import precision
from ..files.mapped_weights import MappedWeights, is_single_safetensors, load_mapped
from ..remote import POOL
from .engine_model import EngineModel
from .fallback import always_stock
from .model_code import ModelCode
from .patcher import ParallelPatcher, make_parallel
from .plain_model import PlainModel, cannot_be_sent
from .router import Loaded, Router

_HOST = torch.device("cpu")
_UNET_MODULES = ("comfy.ldm.modules.diffusionmodules.openaimodel", "comfy.ldm.cascade.")
_UNET = "the model is a U-Net, whose convolutions cannot be shared out by token"


def load_model(
    path: str, config: ParallelConfig | None, weight_dtype: str = "default", is_checkpoint: bool = False
) -> Any:
    config = config or default_config()
    if is_pickled(path):
        return as_pickled(comfy.sd.load_diffusion_model(path, precision.stock_options(weight_dtype)), config)
    return _load(path, config, weight_dtype, is_checkpoint, comfy.model_patcher.CoreModelPatcher)


def as_pickled(patcher: Any, config: ParallelConfig | None) -> Any:
    config, reason = config or default_config(), "a pickled file, which the workers never open"
    return always_stock(patcher, reason, plan_in_comfyui(config), config.strict)


def _load(path: str, config: ParallelConfig, weight_dtype: str, is_checkpoint: bool, stock_class: type) -> Any:
    plan, device = plan_in_comfyui(config), management.get_torch_device()
    is_dynamic = stock_class(torch.nn.Module(), device, _HOST).is_dynamic()
    options = precision.stock_options(weight_dtype)
    model = load_mapped(path, options, is_dynamic, is_checkpoint)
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
        patcher.cached_patcher_init = (
            (comfy.sd.load_checkpoint_guess_config_model_only, (path,))
            if is_checkpoint
            else (comfy.sd.load_diffusion_model, (path, options))
        )
    load_static = functools.partial(_load, path, config, weight_dtype, is_checkpoint, ModelPatcher)
    return _on_workers(patcher, engine, Loaded(plan, config.strict, weights, load_static))


def _on_workers(patcher: Any, engine: EngineModel, loaded: Loaded) -> Any:
    inner = patcher.model.diffusion_model
    if any(each.__module__.startswith(_UNET_MODULES) for each in type(inner).__mro__):
        engine.client.share_rows_instead(_UNET, under_any_patches=True)
    return make_parallel(patcher, Router(inner, engine, loaded))


def apply(patcher: Any, config: ParallelConfig | None) -> Any:
    """Another loader's MODEL, on the workers. A MODEL that is already ours is left as it is."""
    if isinstance(patcher, ParallelPatcher):
        if config is not None and plan_in_comfyui(config) != patcher.router.loaded.plan:
            raise InputError("This MODEL is already parallel, with another config. Give the config to its loader.")
        return patcher
    config = config or default_config()
    plan, model = plan_in_comfyui(config), patcher.model
    if not isinstance(getattr(model, "diffusion_model", None), torch.nn.Module):
        return always_stock(patcher, "a MODEL with no diffusion model of the usual kind", plan, config.strict)
    if patcher.is_dynamic() and type(patcher).load is not comfy.model_patcher.CoreModelPatcher.load:
        return always_stock(patcher, "a MODEL that pages its weights in by code of its own", plan, config.strict)
    if _takes_only_plain_data(plan):
        return always_stock(patcher, f"a model from another loader, which {cannot_be_sent(plan)}", plan, config.strict)
    inner, ours = model.diffusion_model, patcher.clone()
    # Under --highvram, the weights would otherwise stay on ComfyUI's GPU beside the worker's.
    ours.offload_device = _HOST

    def load_static() -> Any:
        return apply(patcher.clone(disable_dynamic=True), config)

    spec = ModelSpec(type(model).__name__, "", model.get_dtype(), model.get_dtype_inference())
    engine = _mirrored(model, ModelCode(inner), spec, plan, config)
    return _on_workers(ours, engine, Loaded(plan, config.strict, None, load_static))


def _takes_only_plain_data(plan: Plan) -> bool:
    return bool(plan.machines) or management.get_torch_device().type != torch.device(plan.devices[0]).type


def _mirrored(model: Any, code: ModelCode, spec: ModelSpec, plan: Plan, config: ParallelConfig) -> EngineModel:
    client = EngineClient(POOL, spec, type(model).__name__, plan, may_decline=not config.strict)
    return EngineModel(model.diffusion_model, code, client)
