"""Deciding how each object crosses to the other process."""

import collections
import copyreg
import enum
import functools
import importlib
import logging
import random
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher

from ....dist_backend.errors import name_object
from ..weights import FETCH
from . import code, kinds, remote, tensors
from .kinds import Kind, Recipe
from .origins import has_importable_name, is_importable, is_own, is_stock_module
from .unavailable import Unavailable, refuse_use

# Pickled in place, wherever they occur.
IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, tuple, frozenset, slice, range, type(...), type(NotImplemented)}
    | {torch.dtype, torch.Size, types.CodeType, types.MethodType, types.BuiltinFunctionType}
    | {classmethod, staticmethod, property}
)
CONTAINERS = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)
# Objects of these modules and classes belong to ComfyUI's process.
_STAYING: tuple[str, ...] = (
    "server.",
    "execution.",
    "comfy_execution.",
    "asyncio.",
    "aiohttp.",
    "threading.",
    "queue.",
    "concurrent.",
)
_STAYING += ("comfy.sd.VAE", "comfy.sd.CLIP", "comfy.utils.ProgressBar", "tqdm.", "_io.", "tempfile.", "socket.")
# What `ModelPatcher` notes on the modules that it loads. Each process has its own, as it has its own call hooks.
_LOAD_STATE = (
    "comfy_cast_weights prev_comfy_cast_weights comfy_force_cast_weights comfy_patched_weights weight_function "
    "bias_function model_loaded_weight_memory model_offload_buffer_memory model_lowvram lowvram_patch_counter "
    "current_weight_patches_uuid dynamic_vbars dynamic_pins _v _v_signature _v_weight _v_bias _v_block _pin _pins "
    "_pin_state _prefetch seed_key weight_lowvram_function bias_lowvram_function _compiled_call_impl"
)
LOAD_STATE = frozenset([*_LOAD_STATE.split(), FETCH])
_TRITON_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_PATCHER_STATE = ("model", "load_device", "offload_device", "object_patches", "object_patches_backup")


class MirroredPatcher(ModelPatcher):
    """What a worker has of a MODEL that a patch refers to: enough to reach its modules."""

    def __getattr__(self, name: str) -> Any:
        refuse_use(f"a MODEL's {name}")

    # A model asks this to decide whether to keep a cache. The engine sets it for each call.
    free_memory: ClassVar[Callable[[], int]]

    def get_free_memory(self, device: torch.device) -> float:
        return MirroredPatcher.free_memory()

    def __del__(self) -> None:
        pass


class Patcher(kinds.Instance):
    def recipe(self, value: Any) -> Recipe:
        return object.__new__, (MirroredPatcher,)

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {name: getattr(value, name) for name in _PATCHER_STATE}


class Opaque(Kind):
    """An object that pickles itself in its own way. A change to it is noticed, and cannot be passed on."""


class MadeFrom(Kind):
    """An object that never changes."""

    def __init__(self, recipe: Callable[[Any], Recipe]) -> None:
        self._recipe = recipe

    def recipe(self, value: Any) -> Recipe:
        return self._recipe(value)


def _cached(function: Any, size: int | None) -> Any:
    return functools.lru_cache(size)(function)


def _triton_kernel(function: Any, annotations: Any, defaults: Any, options: Any) -> Any:
    """Triton reads the function's signature at once, before the mirror has filled the function in."""
    function.__annotations__, function.__defaults__ = dict(annotations), defaults
    return importlib.import_module("triton").jit(function, **dict(options))


def _triton_recipe(kernel: Any) -> Recipe:
    """Each process compiles a Triton kernel for itself, so only its function crosses."""
    function, options = kernel.fn, tuple((name, getattr(kernel, name)) for name in _TRITON_OPTIONS)
    return _triton_kernel, (function, tuple(function.__annotations__.items()), function.__defaults__, options)


def _logger(name: str, level: int) -> logging.Logger:
    (logger := logging.getLogger(name)).setLevel(level or logger.level)
    return logger


def _import_recipe(value: Any) -> Recipe:
    if isinstance(value, types.ModuleType):
        return code.module_recipe(value.__name__)
    return code.find, (value.__module__, value.__qualname__, False)


OPAQUE, STORAGES, WEIGHTS = Opaque(), tensors.Storages(), tensors.Weights()
REMOTE, MEMORIES = remote.RemoteTensors(), remote.RemoteMemories()
# A module, or a function or class of a library that ComfyUI does not bring. The other side imports it.
IMPORTED = MadeFrom(_import_recipe)
_TRITON = MadeFrom(_triton_recipe)
STAYS = MadeFrom(lambda value: (Unavailable, (name_object(value),)))
_DICT, _ITEMS, _INSTANCE, _PATCHER = kinds.Dict(), kinds.Items(), kinds.Instance(), Patcher()
LAYERS, _SLOTTED, _SUBCLASSED = kinds.Instance(LOAD_STATE.__contains__), kinds.Slotted(), kinds.Subclassed()
_BY_TYPE: dict[type, Kind] = {
    **{each: _DICT if issubclass(each, dict) else _ITEMS for each in CONTAINERS},
    kinds.OrderedSet: _ITEMS,
    torch.UntypedStorage: STORAGES,
    logging.Logger: MadeFrom(lambda value: (_logger, (value.name, value.level))),
    types.CellType: kinds.Cell(),
    functools.partial: kinds.Partial(),
    weakref.ref: MadeFrom(lambda value: (weakref.ref, (value(),))),
    type(functools.cache(id)): MadeFrom(lambda value: (_cached, (value.__wrapped__, value.cache_info().maxsize))),
    torch.Generator: kinds.GENERATOR,
    random.Random: kinds.ByValue(lambda value: (random.Random, ()), random.Random.getstate, random.Random.setstate),
}
_IS_IMMUTABLE_TYPE, _IS_HEAP_TYPE = 1 << 8, 1 << 9


class Classifier:
    def __init__(self) -> None:
        self.namespace = code.Namespace()
        self.function, self._module = code.Function(self.namespace), code.Module(self.namespace)
        self._class, self.shared = code.Class(), tensors.SharedMemory()
        self.tensors, self._arrays = tensors.Tensors(self.shared), tensors.Arrays(self.shared)
        self._by_type: dict[type, Kind | None] = dict(_BY_TYPE)

    def kind_of(self, value: Any) -> Kind | None:
        """None for what pickle can send by name or in place."""
        cls = type(value)
        if cls is dict and id(value) in self.namespace.tables:
            return self.namespace
        if cls is types.FunctionType:
            return _by_name(value) if has_importable_name(value) else self.function
        if issubclass(cls, types.ModuleType):
            return IMPORTED if is_importable(value.__name__) else self._module
        if issubclass(cls, type):
            return None if not _is_python(value) else _by_name(value) if has_importable_name(value) else self._class
        if cls is np.ndarray and not value.dtype.hasobject:
            return self._arrays
        if cls not in self._by_type:
            self._by_type[cls] = self.tensors if issubclass(cls, torch.Tensor) else _kind_of_instances(cls)
        return self._by_type[cls]


def _by_name(value: Any) -> Kind | None:
    return None if is_stock_module(value.__module__) else IMPORTED


def _kind_of_instances(cls: type) -> Kind | None:
    if issubclass(cls, ModelPatcher):
        return _PATCHER
    if issubclass(cls, torch.nn.Module):
        return LAYERS
    if issubclass(cls, tuple | enum.Enum | np.generic | str | int | float):
        return None
    if f"{cls.__module__}.{cls.__qualname__}" == "triton.runtime.jit.JITFunction":
        return _TRITON
    is_bridge = is_own(cls.__module__) and ".nodes.native." not in cls.__module__
    if is_bridge or any(f"{each.__module__}.{each.__qualname__}".startswith(_STAYING) for each in cls.__mro__):
        return STAYS
    if cls in copyreg.dispatch_table or cls.__module__.partition(".")[0] in ("logging", "typing", "weakref"):  # type: ignore[attr-defined]
        return OPAQUE
    if issubclass(cls, dict | list) and not issubclass(cls, collections.defaultdict):
        return _SUBCLASSED
    if cls is types.SimpleNamespace or _is_plain(cls):
        return _SLOTTED if kinds.slots_of(cls) or not cls.__dictoffset__ else _INSTANCE
    return OPAQUE


def _is_python(cls: type) -> bool:
    return cls.__flags__ & (_IS_IMMUTABLE_TYPE | _IS_HEAP_TYPE) == _IS_HEAP_TYPE


def _is_plain(cls: type) -> bool:
    """Whether the class is written in Python all the way down, and has no way of its own to be pickled."""
    own = [vars(each) for each in cls.__mro__[:-1]]
    is_python = all(map(_is_python, cls.__mro__[:-1]))
    is_python &= not any(isinstance(each.get("__new__"), types.BuiltinFunctionType) for each in own)
    return is_python and not any("__reduce__" in each or "__reduce_ex__" in each for each in own)
