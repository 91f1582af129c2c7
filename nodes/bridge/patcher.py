"""A `ModelPatcher` for a model whose weights are on the workers."""

import math
from typing import Any, NoReturn

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher

from ...dist_backend.errors import name_some
from .remote import POOL, RemoteModel, refusal

_COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class RemotePatcher(ModelPatcher):
    """ComfyUI makes room on its own GPU by the sizes given here, so they count the worker on that GPU, if any."""

    @property
    def remote(self) -> RemoteModel:
        return self.model.parallel_dit

    def model_size(self) -> int:
        if str(self.load_device) not in self.remote.plan.devices:
            return 0
        return self.model.parallel_dit_parameters * self.remote.spec.compute_dtype.itemsize

    def loaded_size(self) -> int:
        return self.model_size() if POOL.holds(self.remote.spec) else 0

    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI batches the prompt with the negative prompt only if this is large. CFG parallel needs that batch."""
        return math.inf

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, force_patch_weights: bool = False
    ) -> int:
        """How ComfyUI makes this clone the one in use."""
        self.unpatch_model(unpatch_weights=False)
        self.remote.unsupported = self._unsupported()
        if not self.remote.unsupported:
            self.patch_model(load_weights=False)
            self.remote.compute_in(self.model.get_dtype_inference())
        self.model.device = device_to
        # What ComfyUI has freed is of no use to another process until its allocator lets go.
        comfy.model_management.soft_empty_cache()
        return 0

    def load(self, device_to: torch.device | None = None, *args: Any, **kwargs: Any) -> None:
        """There is nothing to move here."""

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, force_patch_weights: bool = False
    ) -> int:
        """Freeing nothing makes ComfyUI go on to unload the whole model."""
        return 0

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(unpatch_weights=False)
        if unpatch_weights:
            self.remote.offload()

    def pre_run(self) -> None:
        self.remote.check()
        super().pre_run()

    def cleanup(self) -> None:
        super().cleanup()
        POOL.rest()

    def get_key_patches(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(["reading the model's weights (a model merge)"])

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(["saving the model's weights"])

    def _unsupported(self) -> list[str]:
        """Whatever would change the weights or the modules, which exist only on the workers."""
        inside = [name for name in self.object_patches if name.partition(".")[0] == "diffusion_model"]
        found = {
            "a LoRA or model merge, on": list(self.patches),
            "a hook LoRA, on": [key for patches in self.hook_patches.values() for key in patches],
            "a weight wrapper, on": list(self.weight_wrapper_patches),
            "an injection such as a bypass LoRA:": list(self.injections),
            "an object patch, on": inside,
        }
        things = [f"{what} {name_some(names, 2)}" for what, names in found.items() if names]
        if "torch_compile_kwargs" in self.model_options:
            things.append("TorchCompileModel")
        if self.object_patches.get("manual_cast_dtype") not in (None, *_COMPUTE_DTYPES):
            things.append(f"computing in {self.object_patches['manual_cast_dtype']}")
        return things
