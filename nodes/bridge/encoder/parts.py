"""A text encoder in parts, each on a GPU of its own. ComfyUI's own patchers load them, and its own code computes.

A module that ComfyUI has loaded is tied to that device. So these are other modules, on the same weights in RAM, and the
loader's stay as they are for whatever else uses them.
"""

import copy
import functools
import itertools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher, ModelPatcherDynamic
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ....dist_backend.sharded_tensor.blocks import blocks_in
from ...native.mirror.classify import LOAD_STATE

_NOT_COPIED = LOAD_STATE | {"_parameters", "_buffers", "_modules", "dynamic_patchers"}
# What a node can add to a patcher that the parts would not follow.
_EXTRAS = ("hook_patches", "forced_hooks", "injections", "weight_wrapper_patches", "wrappers", "callbacks")


def can_move(patcher: Any) -> bool:
    """Whether it is a stock encoder with at most LoRAs, where the loader put it."""
    is_stock = type(patcher) in (ModelPatcher, ModelPatcherDynamic) and not any(getattr(patcher, n) for n in _EXTRAS)
    is_as_loaded = (patcher.load_device, patcher.offload_device.type) == (management.get_torch_device(), "cpu")
    if not (is_stock and is_as_loaded and patcher.object_patches.keys() <= {"manual_cast_dtype"}):
        return False
    return not any(map(_has_code_of_its_own, patcher.model.modules()))


def _has_code_of_its_own(module: nn.Module) -> bool:
    is_bound = any(type(each) is types.MethodType for each in vars(module).values())
    return bool(module._forward_hooks or module._forward_pre_hooks or is_bound or "forward" in vars(module))


def can_spread(model: nn.Module) -> bool:
    """One that generates text writes into its blocks' arguments, which must then be on one GPU."""
    return not any(getattr(each, "graph_dynamic_vbar_blocks", False) for each in model.modules())


class EncoderParts:
    def __init__(self, patcher: Any, sizes: Mapping[torch.device, float]) -> None:
        """The first of the devices takes all but the blocks, and then each takes blocks up to about its size."""
        management.unload_model_and_clones(patcher)
        self._model = _copy_of(patcher.model, {})
        home, *others = sizes
        blocks = [block for _, block in blocks_in(self._model)]
        ends = list(itertools.accumulate(map(management.module_size, blocks), initial=0))
        start = management.module_size(self._model) - ends[-1]
        limits = list(itertools.accumulate(sizes.values()))
        own: dict[torch.device, list[nn.Module]] = {each: [] for each in sizes}
        for block, (low, high) in zip(blocks, itertools.pairwise(ends), strict=True):
            own[[*sizes][sum(start + (low + high) / 2 > each for each in limits[:-1])]].append(block)
        holders = {home: _without(self._model, {each for device in others for each in own[device]})}
        for device in filter(own.get, others):
            holders[device] = _with_only(self._model, {*own[device]})
            for block in own[device]:
                vars(block)["_compiled_call_impl"] = functools.partial(_call_on, device, home, block._call_impl)
        self.patchers = [type(patcher)(holder, device, patcher.offload_device) for device, holder in holders.items()]

    def standing_in_for(self, clip: Any) -> Any:
        """A CLIP that encodes as this clone would."""
        for copied, original in zip(self._model.modules(), clip.cond_stage_model.modules(), strict=True):
            vars(copied).update(_attributes(original))
        for each in self.patchers:
            each.patches, each.patches_uuid = clip.patcher.patches, clip.patcher.patches_uuid
            each.object_patches, each.force_cast_weights = clip.patcher.object_patches, clip.patcher.force_cast_weights
        other = copy.copy(clip)
        other.cond_stage_model, other.patcher = self._model, self.patchers[0]
        other.load_model = functools.partial(_load, self._model, self.patchers)
        return other


def _load(model: Any, patchers: Sequence[Any], tokens: Any) -> None:
    estimate = getattr(model, "memory_estimation_function", lambda tokens, device: 0)
    management.load_models_gpu(list(patchers), memory_required=estimate(tokens, device=patchers[0].load_device))


def _call_on(device: torch.device, home: torch.device, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda each: each.to(device) if each.is_cuda else each, (args, kwargs))
    with torch.cuda.device(device):
        result = call(*args, **kwargs)
    return tree_map_only(Tensor, lambda each: each.to(home) if each.is_cuda else each, result)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if name not in _NOT_COPIED}


def _copy_of(module: Any, made: dict[int, Any]) -> Any:
    """What the original has in several places, the copy has too."""

    def view_of(tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and id(tensor) not in made:
            made[id(tensor)] = nn.Parameter(tensor.detach(), requires_grad=False)
        return made.get(id(tensor))

    if module is not None and id(module) not in made:
        vars(other := object.__new__(type(module))).update(
            _attributes(module),
            _parameters={name: view_of(each) for name, each in module._parameters.items()},
            _buffers=dict(module._buffers),
            _modules={name: _copy_of(each, made) for name, each in module._modules.items()},
        )
        made[id(module)] = other
    return made.get(id(module))


def _without(module: nn.Module, blocks: Collection[nn.Module]) -> nn.Module:
    """It has the module's own tables of weights, so loading it loads the module."""
    children = {
        name: _without(child, blocks) if _leads_to(child, blocks) else child
        for name, child in module.named_children()
        if child not in blocks
    }
    vars(holder := object.__new__(type(module))).update(vars(module), _modules=children)
    return holder


def _with_only(module: nn.Module, blocks: Collection[nn.Module]) -> nn.Module:
    if module in blocks:
        return module
    children = ((name, child) for name, child in module.named_children() if _leads_to(child, blocks))
    (holder := nn.Module())._modules.update((name, _with_only(child, blocks)) for name, child in children)
    return holder


def _leads_to(module: nn.Module, blocks: Collection[nn.Module]) -> bool:
    return any(each in blocks for each in module.modules())
