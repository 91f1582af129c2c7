"""A model on the family engine: whether that is exact for a clone and a call, and the call as its plain data."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ....dist_backend.errors import UnsupportedError, name_some
from ....dist_backend.planning.config import LOSSY_KERNELS
from ....dist_backend.pool import Job
from ...native.calls import autocast_dtype
from ..compat import refusal
from ..files.mapped_weights import MappedWeights
from ..files.precision import COMPUTE_DTYPES
from ..jobs import job_for
from ..model.model_code import ModelCode, lora_code
from ..model.module_changes import ModuleChanges, describe
from ..remote import RemoteModel
from . import lora
from .controlnets import addon_of
from .forward_spec import ForwardSpec, forward_name, named_arguments
from .known_patches import OVERRIDE, chosen_kernel

# Where TorchCompileModel leaves its settings.
COMPILE_SETTINGS = "torch_compile_kwargs"


class FamilyModel:
    def __init__(
        self, model: nn.Module, code: ModelCode, weights: MappedWeights, remote: RemoteModel, forward_spec: ForwardSpec
    ) -> None:
        self.remote, self._model, self._code, self._weights, self._spec = remote, model, code, weights, forward_spec
        self._bind = named_arguments(getattr(model, forward_name(model)))
        # The model's other methods that need weights.
        self.entry_points = forward_spec.entry_points
        self._kernel = remote.plan.kernel
        self._changes = ModuleChanges(model, code)

    def take(self, patcher: Any) -> list[str]:
        """Have the next calls use this clone's LoRAs and settings, or say what it has that they cannot."""
        if things := _unsupported(patcher) or list(self._weights.changed(values_too=True))[:2]:
            return things
        if patcher.patches and (things := describe(lora_code().overrides())):
            return things[:2]
        remote = self.remote
        try:
            if remote.patches_uuid != patcher.patches_uuid:
                remote.patches, remote.patches_uuid = lora.as_data(patcher, self._model), patcher.patches_uuid
            addon = addon_of(patcher.model_options.get("transformer_options", {}))
        except lora.Unsupported as error:
            return [str(error)]
        except UnsupportedError as error:
            return error.things
        remote.use(patcher.model.get_dtype_inference(), patcher.force_cast_weights, addon)
        remote.plan = replace(remote.plan, compile=patcher.model_options.get(COMPILE_SETTINGS, {}).get("backend"))
        return []

    def changes(self) -> list[str]:
        """What nodes have done to the modules themselves."""
        of_loras = describe(lora_code().overrides()) if self.remote.patches else ()
        return [*of_loras, *self._changes.find(), *self._weights.changed(values_too=False)]

    def job(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Job, dict[str, Any], torch.device]:
        """A call's job, its options, and the device for its result. Raises `UnsupportedError` if it is not exact."""
        if changes := self.changes():
            raise refusal([name_some(changes, 2)])
        arguments = self._bind(*args, **kwargs)
        options = arguments.get("transformer_options", {})
        if autocast_dtype(arguments["timestep"].device):
            raise refusal(["a call under torch.autocast"])
        if kernel := chosen_kernel(options.get(OVERRIDE)):
            arguments["transformer_options"] = options | {OVERRIDE: None}
        # A choice of an exact kernel leaves that to the config, unless the config's is not exact.
        is_left = kernel is None or (kernel == "auto" and self._kernel not in LOSSY_KERNELS)
        if (wanted := self._kernel if is_left else kernel) != self.remote.plan.kernel:
            self.remote.plan = replace(self.remote.plan, kernel=str(wanted))
        inputs, constants = self._spec.prepare(self._model, arguments, self._code.may_read)
        return job_for(self.remote.plan, inputs, constants, options), options, arguments["timestep"].device

    def entry_point(self, name: str, text: torch.Tensor, **options: Any) -> torch.Tensor:
        return self.remote.entry_point(name, {"text": text, **options}).to(text.device)


def _unsupported(patcher: Any) -> list[str]:
    found = {
        "a hook LoRA, on": [key for patches in patcher.hook_patches.values() for key in patches],
        "a weight wrapper, on": list(patcher.weight_wrapper_patches),
        "an injection such as a bypass LoRA:": list(patcher.injections),
    }
    things = [f"{what} {name_some(names, 2)}" for what, names in found.items() if names]
    if (mode := patcher.model_options.get(COMPILE_SETTINGS, {}).get("mode")) not in (None, "default"):
        things.append(f"compiling in the mode {mode}")
    if patcher.object_patches.get("manual_cast_dtype") not in (None, *COMPUTE_DTYPES):
        things.append(f"computing in {patcher.object_patches['manual_cast_dtype']}")
    return things
