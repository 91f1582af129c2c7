"""Having the workers run a sampling's ControlNets. Stock's code still prepares the hint and the inputs, here."""

import functools
from collections.abc import Iterator
from typing import Any

import comfy.model_management as management
from comfy.controlnet import ControlBase, ControlNet
from comfy.model_patcher import ModelPatcher, ModelPatcherDynamic
from torch import nn

from ...native.controls import PendingControl
from ...native.mirror.origins import is_foreign
from .hooks import has_pack_code_around

_SETTINGS = "strength", "strength_type", "global_average_pooling"


class _NotingCalls:
    """In the place of a ControlNet's network."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self.dtype = network, network.dtype

    def __call__(self, **inputs: Any) -> PendingControl:
        return PendingControl(self._network, tuple(inputs.items()))


class _OnWorkers(ControlNet):
    def __init__(self, control: Any, previous: Any) -> None:
        self.__dict__.update(
            vars(control), control_model=_NotingCalls(control.control_model), previous_controlnet=previous
        )

    def control_merge(self, control: PendingControl, control_prev: Any, output_dtype: None) -> PendingControl:
        return control._replace(
            settings=tuple((name, getattr(self, name)) for name in _SETTINGS), previous=control_prev
        )

    def get_models(self) -> list[Any]:
        return ControlBase.get_models(self)


def send_controls(patcher: Any, conds: dict[str, list[dict[str, Any]]]) -> None:
    """`conds` are the sampling's own copies. A ControlNet that another has to add to in this process stays here."""
    controlled = [each for listed in conds.values() for each in listed if each.get("control") is not None]
    if not controlled or has_pack_code_around(patcher):
        return
    if not patcher.is_sampling:
        chains = (_chain(each["control"]) for each in controlled)
        patcher.controls = [*dict.fromkeys(each.control_model_wrapped for chain in chains for each in chain)]
        for each in patcher.controls:
            management.unload_model_and_clones(each)

    @functools.cache
    def sent(control: Any) -> Any:
        is_sent = control is not None and _is_stock(control) and control.control_model_wrapped in patcher.controls
        return _OnWorkers(control, sent(control.previous_controlnet)) if is_sent else control

    for each in controlled:
        each["control"] = sent(each["control"])


def _chain(control: Any) -> Iterator[Any]:
    while control is not None and _is_stock(control):
        yield control
        control = control.previous_controlnet


def _is_stock(control: Any) -> bool:
    if type(control) is not ControlNet or control.multigpu_clones or control.extra_hooks:
        return False
    loader, methods = control.control_model_wrapped, (control.get_control, control.control_merge)
    is_as_loaded = type(loader) in (ModelPatcher, ModelPatcherDynamic) and not (loader.patches or loader.object_patches)
    return is_as_loaded and not any(map(is_foreign, (control.control_model, *methods)))
