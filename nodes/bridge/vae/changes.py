"""Noticing what a node has done to a VAE. The workers read theirs from its file, and would not see it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import comfy.sd
from torch import Tensor

from ...native.fingerprints import weight_fingerprint
from ..model.model_code import ModelCode
from ..model.module_changes import ModuleChanges


class VaeChanges:
    def __init__(self, vae: comfy.sd.VAE) -> None:
        self._model, self._dtype = vae.first_stage_model, vae.vae_dtype
        self._modules = ModuleChanges(self._model, ModelCode(self._model))
        # For each weight, the forms that ComfyUI's own loading has given it.
        self._forms: dict[str, set[Hashable]] = defaultdict(set)
        self.accept_weights()

    def __deepcopy__(self, memo: Any) -> "VaeChanges":
        """A copy of the VAE has other modules, which is a change."""
        return self

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._model.named_parameters()
        yield from self._model.named_buffers()

    def accept_weights(self) -> None:
        for name, weight in self._weights():
            self._forms[name].add(weight_fingerprint(weight))

    def find(self, vae: comfy.sd.VAE) -> str | None:
        if vae.first_stage_model is not self._model:
            return "a replaced first_stage_model"
        if vae.vae_dtype != self._dtype:
            return "another vae_dtype"
        if vae.patcher.patches or vae.patcher.object_patches or vae.patcher.weight_wrapper_patches:
            return "a patch"
        weights = (name for name, each in self._weights() if weight_fingerprint(each) not in self._forms[name])
        return next(self._modules.find(), None) or next((f"a change to the weight {name}" for name in weights), None)
