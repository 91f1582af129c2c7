"""A node's inputs as a key. Two keys are equal only if the node would be given the same values and the same models."""

import enum
import inspect
import uuid
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from comfy.hooks import HookGroup
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ....dist_backend.protocol import precision
from ...native.fingerprints import weight_fingerprint
from ...native.mirror.origins import has_importable_name
from ..model.hooks import has_pack_code

_PLAIN = bool, int, float, str, bytes, type(None), torch.dtype, torch.device, enum.Enum


class NoKeyError(Exception):
    """The inputs hold something whose effect cannot be told from its values."""


def key_of(kind: str, inputs: dict[str, Any]) -> Hashable:
    try:
        return kind, _key(inputs), repr(precision.read())
    except RecursionError:
        raise NoKeyError from None


def is_model(value: Any) -> bool:
    """Also a text encoder, a VAE and the like."""
    return isinstance(value, ModelPatcher | nn.Module) or isinstance(getattr(value, "patcher", None), ModelPatcher)


def _key(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, uuid.UUID):
        # A guider gives each conditioning a new one, only to tell them apart.
        return uuid.UUID
    if isinstance(value, Tensor):
        return _key_of_tensor(value)
    if isinstance(value, dict):
        # A guider has its model's options, which may hold whole networks.
        return tuple((name, id(each) if name == "model_options" else _key(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return type(value), *map(_key, value)
    if is_model(value):
        patcher = getattr(value, "patcher", value)
        return weakref.ref(value), getattr(patcher, "patches_uuid", None)
    if has_pack_code(value) or isinstance(value, HookGroup):
        raise NoKeyError
    if inspect.isfunction(value) and has_importable_name(value):
        return value
    if inspect.isfunction(value):
        return value.__code__, _key([each.cell_contents for each in value.__closure__ or ()]), _key(value.__defaults__)
    if inspect.isroutine(value) or not hasattr(value, "__dict__") or inspect.isclass(value) or inspect.ismodule(value):
        raise NoKeyError
    return type(value), _key(vars(value))


def _key_of_tensor(tensor: Tensor) -> Hashable:
    if (key := weight_fingerprint(tensor)) is None:
        raise NoKeyError
    return key, tensor.device
