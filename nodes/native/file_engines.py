"""ComfyUI's models and VAEs in a worker that builds them from their files, with ComfyUI's own loaders."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import comfy.model_management as management
import comfy.sd
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn
from torch.utils._pytree import tree_map

from ...dist_backend.errors import InputError
from ...dist_backend.protocol.plain_calls import PlainCall
from ...dist_backend.weights.files import file_stamp
from ...dist_backend.weights.header import file_error
from ...dist_backend.weights.safetensors_file import read_safetensors
from ...dist_backend.worker import plain_engine
from ...dist_backend.worker.engine_context import EngineContext
from ...dist_backend.worker.module_weights import ModuleWeights
from ..bridge.files.mapped_weights import MappedWeights, assigning, load_mapped
from .attention_hooks import attention_hooks
from .calls import Weights, tree_of
from .dynamic_weights import DynamicWeights
from .host_facts import least_free_memory
from .kernel_hooks import kernel_hooks
from .mapped_file import mapped_tensors
from .plain_data import KINDS, outline_of
from .static_weights import StaticWeights
from .stock_layer import is_by_token
from .weights import FETCH

_SCALARS = (bool, int, float, str)


class _FileEngine(plain_engine.PlainEngine):
    kinds, private_attributes = KINDS, (FETCH,)

    def __init__(self, device: torch.device, file: tuple[str, str] | None) -> None:
        super().__init__(device)
        assert file is not None
        (self._path, stamp), self._hooks = file, (attention_hooks(), kernel_hooks())
        if file_stamp(self._path) != stamp:
            raise file_error(self._path, "changed on disk after the loader read it. Queue the prompt again.")

    def is_by_token(self, layer: nn.Module) -> bool:
        return is_by_token(layer)

    def run(self, model: nn.Module, call: PlainCall, context: EngineContext) -> Any:
        for each in self._hooks:
            each.begin_call(self.split)
        # ComfyUI's models write into their options, which its sampler makes afresh for each call.
        args, kwargs = tree_map(lambda each: each, (call.args, call.kwargs))
        args, kwargs = self.split.by_rows(args, kwargs)
        with _alike_on_all_workers(context, call.settings["total_memory"]):
            return getattr(model, call.method)(*args, **kwargs)

    def end_run(self) -> None:
        super().end_run()
        for each in self._hooks:
            each.end_run()


class ModelEngine(_FileEngine):
    methods = ("forward", "_forward")

    def build(self, recipe: Any, parts: int) -> tuple[nn.Module, plain_engine.Weights]:
        is_dynamic = recipe["is_dynamic"]
        # The client's device has decided this, and the dtype of the arguments with it.
        with _replaced(management, unet_manual_cast=lambda *args, **kwargs: recipe["built_to_cast"]):
            model = load_mapped(self._path, recipe["options"], is_dynamic).diffusion_model
        _require_outline(model, recipe["outline"])
        MappedWeights(model, is_dynamic).convert()
        loading = recipe["cast"], ModelPatcher, (("force_cast_weights", recipe["force_cast"]),), is_dynamic
        weights = Weights(model, (), tree_of(model), recipe["patches"], {}, *loading, ())
        return model, (DynamicWeights if is_dynamic else StaticWeights)(weights, self.device, parts)


class VaeEngine(_FileEngine):
    methods = ("encode", "decode", "encode_tiled", "decode_tiled", "_decode_pixels")

    def build(self, recipe: Any, parts: int) -> tuple[nn.Module, plain_engine.Weights]:
        header = read_safetensors(self._path)
        prefixes = dict.fromkeys(recipe["prefixes"], "")
        tensors = comfy.utils.state_dict_prefix_replace(mapped_tensors(header, False), prefixes, filter_keys=True)
        # Converting the empty weights that it starts with would only fill memory. Quantised layers note the dtype.
        dtype = recipe["dtype"] if any(name.endswith(".comfy_quant") for name in tensors) else torch.float32
        with assigning():
            model = comfy.sd.VAE(tensors, dtype=dtype, metadata=dict(header.metadata) or None).first_stage_model
        _require_outline(model, recipe["outline"])
        return model, ModuleWeights(model, {}, recipe["dtypes"], self.device, parts)

    def run(self, model: nn.Module, call: PlainCall, context: EngineContext) -> Any:
        before = _attributes_of(model)
        # One that is told its device streams the frames there itself. Some scale their input in place.
        args = tuple(each.to(each.device if "device" in call.kwargs else self.device, copy=True) for each in call.args)
        result = super().run(model, call._replace(args=args), context)
        if len(now := _attributes_of(model)) != len(before) or not all(map(_is_same, now, before)):
            raise InputError("a VAE that keeps something from one call to the next")
        return result


def _attributes_of(model: nn.Module) -> list[Any]:
    return [value for each in model.modules() for value in vars(each).values() if value is not None]


def _is_same(one: Any, other: Any) -> bool:
    return (operator.eq if type(one) in _SCALARS and type(other) in _SCALARS else operator.is_)(one, other)


def _require_outline(model: nn.Module | None, outline: int) -> None:
    if model is None or outline_of(model) != outline:
        raise InputError("other modules than ComfyUI's loader builds from its file")


@contextlib.contextmanager
def _alike_on_all_workers(context: EngineContext, total: int) -> Iterator[None]:
    """ComfyUI's code cuts its work by the device's memory, and tries again if that runs out. Here none may differ."""
    free = least_free_memory(context)

    def get_free_memory(dev: Any = None, torch_free_too: bool = False) -> Any:
        return (free, 0) if torch_free_too else free

    def raise_it(error: Exception) -> None:
        raise error

    changes: dict[str, Any] = {"get_total_memory": lambda *args, **kwargs: total}
    if context.groups.job_and_tensor.size > 1:
        changes |= {"get_free_memory": get_free_memory, "raise_non_oom": raise_it}
    with _replaced(management, **changes):
        yield


@contextlib.contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    usual = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(usual)
