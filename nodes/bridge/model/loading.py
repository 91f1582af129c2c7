"""Making a parallel MODEL, from a file or from another loader's MODEL."""

import functools
import logging
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ....dist_backend.errors import InputError, UnsupportedError
from ....dist_backend.planning.config import ParallelConfig
from ....dist_backend.planning.config_json import default_config
from ....dist_backend.planning.plan import Plan
from ....dist_backend.pool import ModelSpec
from ....dist_backend.pool.plain_client import PlainClient
from ....dist_backend.weights.files import file_stamp, is_gguf
from ....dist_backend.weights.header import file_error, short_name
from ...native.client import EngineClient
from ...native.host import own_settings
from ...native.plain_data import KINDS
from ...workflows.forecast import PICKLES
from ..devices import plan_in_comfyui
from ..families.family_model import FamilyModel
from ..families.weightless import FamilyFile, build_weightless
from ..files import precision
from ..files.mapped_weights import MappedWeights, is_single_safetensors, load_mapped
from ..remote import POOL, RemoteModel
from .engine_model import EngineModel
from .fallback import always_stock
from .model_code import ModelCode
from .patcher import ParallelPatcher, make_parallel
from .plain_model import NEVER_CROSSES, PlainModel
from .router import Engines, Router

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
    file, model = _read(path, weight_dtype, is_dynamic)
    if model is not None and _is_unet(model):
        return always_stock(as_stock(), _UNET, plan, config.strict)
    has_values = model is not None
    model = model if has_values or isinstance(file, str) else file.model
    inner, model.device = model.diffusion_model, _HOST
    code, weights = ModelCode(inner), MappedWeights(inner, is_dynamic)
    family: FamilyModel | str
    if isinstance(file, str):
        family = file
    else:
        # The family engine chooses a GGUF file's dtypes itself. Those of a model with no values say nothing.
        dtypes = (
            {}
            if file.is_quantised and (is_gguf(path) or not has_values)
            else precision.stored_dtypes(inner, is_dynamic)
        )
        spec = replace(file.spec, is_dynamic=is_dynamic, dtypes=dtypes)
        family = FamilyModel(inner, code, weights, _remote(model, spec, plan), file.forward_spec)
    engine: EngineModel | str = "which has no weights here"
    if has_values and plan.machines:
        engine = _plain(model, code, weights, path, precision.stock_options(weight_dtype), plan, config)
    elif has_values:
        engine = _engine(model, code, path, file_stamp(path), plan, config)
    patcher = stock_class(model, device, _HOST)
    if has_values and is_single_safetensors(path):
        patcher.cached_patcher_init = comfy.sd.load_diffusion_model, (path, precision.stock_options(weight_dtype))
    # Only the first load can need `as_stock`, which may hold on to a whole checkpoint.
    load_static = functools.partial(_load, path, config, weight_dtype, _never, ModelPatcher)
    engines = Engines(plan, config.strict, family, engine, weights, load_static, has_values)
    return make_parallel(patcher, Router(inner, engines))


def _never() -> NoReturn:
    raise InputError("The model's file changed on disk after the loader read it. Queue the prompt again.")


def _read(path: str, weight_dtype: str, is_dynamic: bool) -> tuple[FamilyFile | str, Any]:
    """What the family engine makes of the file or why it cannot, and stock's model or None. At least one is there."""
    options = precision.stock_options(weight_dtype)
    try:
        file = build_weightless(path, weight_dtype)
    except InputError as error:
        try:
            model = load_mapped(path, options, is_dynamic)
        except Exception as stocks:
            if isinstance(error, UnsupportedError) and not isinstance(stocks, InputError | OSError):
                raise file_error(
                    path, f"cannot be loaded by ComfyUI: {stocks!r:.300}. Check the file, or update ComfyUI."
                ) from stocks
            model = None
        if model is None:
            raise
        return getattr(error, "things", [f"a file that the family engine cannot read ({error})"])[0], model
    try:
        return file, load_mapped(path, options, is_dynamic)
    except Exception as error:
        # Such as a file that is too large to map, or a layout that this ComfyUI does not know.
        logging.warning(
            "Parallel DiT: ComfyUI cannot load %s (%.300r), so it runs only on the family engine, and takes no patch.",
            short_name(path),
            error,
        )
        return file, None


def apply(patcher: Any, config: ParallelConfig | None) -> Any:
    """Another loader's MODEL, on the ComfyUI engine. A MODEL that is already ours is left as it is."""
    if isinstance(patcher, ParallelPatcher):
        if config is not None and _plan(config) != patcher.router.engines.plan:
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
    inner, ours = model.diffusion_model, patcher.clone()
    # Under --highvram, the weights would otherwise stay on ComfyUI's GPU beside the worker's.
    ours.offload_device = _HOST

    def load_static() -> Any:
        return apply(patcher.clone(disable_dynamic=True), config)

    engine = _engine(model, ModelCode(inner), type(model).__name__, "", plan, config)
    engines = Engines(plan, config.strict, "a model from another loader", engine, None, load_static)
    return make_parallel(ours, Router(inner, engines))


def _remote(owner: object, spec: ModelSpec, plan: Plan) -> RemoteModel:
    remote = RemoteModel(spec, plan)
    weakref.finalize(owner, remote.close).atexit = False
    return remote


def _engine(
    model: Any, code: ModelCode, path: str, stamp: str, plan: Plan, config: ParallelConfig
) -> EngineModel | str:
    if plan.machines:
        return f"which {NEVER_CROSSES}"
    if management.get_torch_device().type != torch.device(plan.devices[0]).type:
        return "which only the ComfyUI engine runs, and that needs ComfyUI and the workers on the same kind of device"
    spec = ModelSpec(path, stamp, model.get_dtype(), model.get_dtype_inference())
    client = EngineClient(POOL, spec, type(model).__name__, plan, may_decline=not config.strict)
    engine = EngineModel(model.diffusion_model, code, client)
    _remote(engine, client.spec, plan)
    return engine


def _plain(
    model: Any,
    code: ModelCode,
    weights: MappedWeights,
    path: str,
    options: dict[str, Any],
    plan: Plan,
    config: ParallelConfig,
) -> PlainModel:
    spec = ModelSpec(path, file_stamp(path), model.get_dtype(), model.get_dtype_inference())
    name = type(model).__name__
    client = PlainClient(POOL, spec, name, plan, "comfyui model", KINDS, own_settings(), not config.strict)
    engine = PlainModel(model.diffusion_model, code, client, weights, options)
    _remote(engine, client.spec, plan)
    return engine


def _is_unet(model: Any) -> bool:
    return any(each.__module__.startswith(_UNET_MODULES) for each in type(model.diffusion_model).__mro__)
