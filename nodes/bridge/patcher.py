"""A `ModelPatcher` for a model whose weights are on the workers."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import torch

from ...dist_backend.errors import name_some
from . import lora
from .compat import refusal
from .controlnets import addon_of
from .memory import Weightless
from .precision import COMPUTE_DTYPES
from .remote import POOL, RemoteModel

# Where TorchCompileModel leaves its settings.
COMPILE_SETTINGS = "torch_compile_kwargs"


class RemotePatcher(Weightless):
    """The MODEL that our loaders return. Its size is 0, because `memory.DeviceMemory` reports the workers' weights."""

    @property
    def remote(self) -> RemoteModel:
        return self.model.parallel_dit

    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI batches the prompt with the negative prompt only if this is large. CFG parallel needs that batch."""
        return math.inf

    def model_patches_models(self) -> list[Any]:
        """A patch's own model runs on the workers, or is refused."""
        return []

    def add_wrapper_with_key(self, wrapper_type: str, key: str | None, wrapper: Any) -> None:
        # TorchCompileModel's wrapper would compile the weightless model. The workers compile their blocks instead.
        if key != "torch.compile":
            super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        """ComfyUI calls this to make this clone the one in use, so its LoRAs and settings are taken over here."""
        super().unpatch_model(unpatch_weights=False)
        self.remote.unsupported = self._unsupported() or self._take_patches()
        if not self.remote.unsupported:
            self.patch_model(load_weights=False)
            addon = addon_of(self.model_options.get("transformer_options", {}))
            self.remote.use(self.model.get_dtype_inference(), self.force_cast_weights, addon)
            backend = self.model_options.get(COMPILE_SETTINGS, {}).get("backend")
            self.remote.plan = replace(self.remote.plan, compile=backend)
        self.model.device = device_to
        return 0

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        # ComfyUI may "unload" this model to make room in the middle of its own run, which needs its object patches.
        if self.model.current_patcher is not self:
            super().unpatch_model(unpatch_weights=False)

    def _take_patches(self) -> list[str]:
        """Have the next call carry this clone's LoRAs, or say why it cannot."""
        remote = self.remote
        if remote.patches_uuid != self.patches_uuid:
            try:
                patches = lora.as_data(self.patches, remote.shapes)
            except lora.Unsupported as error:
                return [str(error)]
            grown = {name: each.grows_to for name, listed in patches.items() for each in listed if each.grows_to}
            # ComfyUI reads a layer's shape to decide what to feed it, as for Flux's Canny and Depth LoRAs.
            for name in {*grown, *(name for name, listed in remote.patches.items() if any(e.grows_to for e in listed))}:
                weight = self.model.diffusion_model.get_parameter(name)
                weight.data = weight.new_empty(grown.get(name, remote.shapes[name]))
            remote.patches, remote.patches_uuid = patches, self.patches_uuid
        return []

    def pre_run(self) -> None:
        self.remote.check()
        super().pre_run()

    def cleanup(self) -> None:
        # Within a `SamplingGroup`, the other members are still sampling.
        if self.remote.group is None:
            super().cleanup()
            POOL.rest()

    def get_key_patches(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(["reading the model's weights (a model merge)"])

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(["saving the model's weights"])

    def _unsupported(self) -> list[str]:
        """Describe this clone's unsupported changes, such as to weights or modules that exist only on the workers."""
        inside = [name for name in self.object_patches if name.partition(".")[0] == "diffusion_model"]
        found = {
            "a hook LoRA, on": [key for patches in self.hook_patches.values() for key in patches],
            "a weight wrapper, on": list(self.weight_wrapper_patches),
            "an injection such as a bypass LoRA:": list(self.injections),
            "an object patch, on": inside,
        }
        things = [f"{what} {name_some(names, 2)}" for what, names in found.items() if names]
        if (mode := self.model_options.get(COMPILE_SETTINGS, {}).get("mode")) not in (None, "default"):
            things.append(f"compiling in the mode {mode}")
        if self.object_patches.get("manual_cast_dtype") not in (None, *COMPUTE_DTYPES):
            things.append(f"computing in {self.object_patches['manual_cast_dtype']}")
        return things
