"""The MODEL that our nodes return. It loads nothing in this process, unless it has had to fall back to stock."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import comfy.model_management as management
import comfy.sampler_helpers
import torch
from comfy.model_patcher import ModelPatcher

from ....dist_backend.errors import InputError
from ...native.calls import rounded
from ...native.gguf_weights import packed_keys, with_patches_apart
from ..files.mapped_weights import stock_dtype
from ..memory import EVERYTHING
from ..ways import WAYS, Way, running_node
from .controls import send_controls
from .fallback import WRAPPER, page_in_patched_layers, vacate_workers
from .router import Router
from .stand_ins import StandIns, integer_weights_to_save
from .token_limit import require_small_latent

_COMPILE = "torch.compile"


class ParallelPatcher(ModelPatcher):
    """Its size is 0 while the model is on the workers, because `memory.DeviceMemory` reports their weights."""

    stock_class: type = ModelPatcher
    router: Router
    current_hooks: Any
    # The node that made this clone.
    made_by: str | None = None
    # Set once this clone has fallen back, and kept unless stock has failed too.
    stock_way: Way | None = None
    retries_workers = False
    # Whether ComfyUI is loading it for a sampling.
    is_preparing = False
    # What stock would want free for this sampling's activations, for each row of a batch.
    row_bytes = 0
    # The models that this sampling runs in this process, such as a ControlNet.
    companions: Sequence[Any] = ()
    # The patchers of the ControlNets that this sampling runs on the workers.
    controls: Sequence[Any] = ()

    @property
    def is_weightless(self) -> bool:
        return self.stock_way is None

    @property
    def is_sampling(self) -> bool:
        return self.model.current_patcher is self

    def get_clone_model_override(self) -> tuple[Any, ...]:
        """ComfyUI keeps this to make further clones on the same modules, and reads only its own two items."""
        return *super().get_clone_model_override(), self.router

    def clone(self, disable_dynamic: bool = False, model_override: Any = None, force_deepcopy: bool = False) -> Any:
        is_made_static = disable_dynamic and self.is_dynamic()
        if is_made_static and not (model_override or force_deepcopy):
            # As in stock, hook LoRAs and TorchCompileModel get modules of their own, which are loaded statically.
            model_override = self.router.loaded.load_static().get_clone_model_override()
        # Another pack's class may take none of these.
        given = {"disable_dynamic": is_made_static, "model_override": model_override, "force_deepcopy": force_deepcopy}
        other = super().clone(**{name: value for name, value in given.items() if value})
        stock_class = ModelPatcher if is_made_static else self.stock_class
        router = self.router if other.model is self.model else model_override and model_override[-1]
        if not isinstance(router, Router):
            # A deep copy, which is a stock model of its own.
            other.__class__, other.size = stock_class, 0
            other.remove_wrappers_with_key("prepare_sampling", WRAPPER)
            return other
        other.__class__, other.router, other.made_by = _class_over(stock_class), router, running_node()
        return other

    def model_size(self) -> int:
        return 0 if self.is_weightless else super().model_size()

    def loaded_size(self) -> int:
        return 0 if self.is_weightless else super().loaded_size()

    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI batches the prompt with the negative prompt only if this is large. CFG parallel needs that batch."""
        return math.inf if self.is_weightless else super().get_free_memory(device)

    def model_patches_models(self) -> list[Any]:
        """A patch's own model runs where the patch does."""
        return [] if self.is_weightless else super().model_patches_models()

    def add_wrapper_with_key(self, wrapper_type: str, key: str | None, wrapper: Any) -> None:
        # TorchCompileModel's wrapper would compile the call to the workers. They compile their blocks instead.
        super().add_wrapper_with_key(
            wrapper_type, key, functools.partial(_if_stock, wrapper) if key == _COMPILE else wrapper
        )

    def load(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_weightless:
            super().load(*args, **kwargs)

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        """ComfyUI calls this to make this clone the one in use."""
        if not self.is_weightless:
            self.router.hand_over()
            with self._patches_apart():
                return super().partially_load(device_to, *args, **kwargs)
        if self.is_sampling and self.router.is_active(self):
            self.inject_model()
            self.router.watch_weights(self, True)
            return 0
        self._put_on_workers()
        self.router.activate(self)
        self.model.device = device_to
        return 0

    def load_here(self, batch: int) -> None:
        """Load it as stock does, for a call of that many rows, which may be under way. `stock_way` must be set."""
        hooks = self.current_hooks
        with self._object_patches_left_alone():
            management.load_models_gpu([self, *self.companions, *self.controls], memory_required=batch * self.row_bytes)
        page_in_patched_layers(self)
        # The call may have hook LoRAs, which were only noted.
        self.patch_hooks(hooks)

    def unload_here(self) -> None:
        """The inverse of `load_here`."""
        hooks, self.stock_way, self.retries_workers = self.current_hooks, None, False
        for each in self.controls:
            management.unload_model_and_clones(each)
        with self._object_patches_left_alone():
            self._put_on_workers()
        self.router.activate(self)
        self.model.device, self.current_hooks = self.load_device, hooks

    def _object_patches_left_alone(self) -> AbstractContextManager[None]:
        """They are in place, and setting them again would undo what a wrapper has set over one for this call."""
        return StandIns((self.__dict__, name, {}) for name in ("object_patches", "object_patches_backup")).placed(True)

    def _put_on_workers(self) -> None:
        self.router.watch_weights(self, False)
        self._unload_weights()
        weights = self.router.loaded.weights
        if self.injections and weights:
            # A bypass LoRA takes its dtype from the weight that it is on.
            weights.convert()
        self.patch_model(load_weights=False)
        if weights:
            weights.restore()

    def _unload_weights(self) -> None:
        """Undo what another clone, or a loader under --highvram, has put on this process's GPU."""
        is_loaded = self.model.current_weight_patches_uuid is not None or self.model.model_loaded_weight_memory > 0
        is_loaded |= any(each.device != self.offload_device for each in self.model.diffusion_model.parameters())
        super().unpatch_model(self.offload_device, unpatch_weights=is_loaded)
        if is_loaded and self.is_dynamic():
            # The line above has asked our own method for this, which frees nothing.
            super().partially_unload(self.offload_device, EVERYTHING)

    def partially_unload(self, *args: Any, **kwargs: Any) -> int:
        if self.is_weightless:
            return 0
        with self._patches_apart():
            return super().partially_unload(*args, **kwargs)

    def _patches_apart(self) -> AbstractContextManager[None]:
        tables = with_patches_apart(self.model, self.patches, self.weight_wrapper_patches)
        names = ("patches", "weight_wrapper_patches") if len(tables[0]) < len(self.patches) else ()
        return StandIns((self.__dict__, *each) for each in zip(names, tables, strict=False)).placed(True)

    def add_hook_patches(self, hook: Any, patches: Any, *args: Any, **kwargs: Any) -> Any:
        if packed_keys(self.model) & {each if isinstance(each, str) else each[0] for each in patches}:
            raise InputError("A hook LoRA cannot be added to GGUF weights. Use an ordinary LoRA, or another file.")
        return super().add_hook_patches(hook, patches, *args, **kwargs)

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if not self.is_weightless:
            super().unpatch_model(device_to, unpatch_weights)
        elif not self.is_sampling:
            # ComfyUI may "unload" this model to make room in the middle of its own run, which needs its object patches.
            super().unpatch_model(unpatch_weights=False)

    def detach(self, unpatch_all: bool = True) -> Any:
        if not hasattr(self, "router"):
            return self.model
        if self.is_weightless and self.is_sampling:
            if not unpatch_all:
                # ComfyUI is about to load this model again, or another clone of it.
                self.router.watch_weights(self, False)
            # With `unpatch_all`, ComfyUI only wants memory, of which this has none to give.
            return self.model if unpatch_all else super().detach(unpatch_all)
        self.router.deactivate(self)
        return super().detach(unpatch_all)

    def patch_hooks(self, hooks: Any) -> None:
        if self.is_weightless:
            self.current_hooks = hooks
        else:
            super().patch_hooks(hooks)

    def pre_run(self) -> None:
        super().pre_run()
        if self.is_weightless:
            self.router.begin_run(self)

    def prepare_state(self, *args: Any, **kwargs: Any) -> None:
        super().prepare_state(*args, **kwargs)
        self.router.begin_step()

    def cleanup(self) -> None:
        # Within a `SamplingGroup`, the other members are still sampling.
        if self.router.group is None:
            super().cleanup()
            self.companions = ()
            self.router.end_run()

    def get_key_patches(self, *args: Any, **kwargs: Any) -> dict[str, list[Any]]:
        # It reads them through `model_state_dict`, and needs no converted copy.
        with StandIns([(self.__dict__, "model_state_dict", super().model_state_dict)]).placed(True):
            found = super().get_key_patches(*args, **kwargs)
        for listed in found.values():
            weight, convert = listed[0]
            if stock_dtype(weight) != weight.dtype:
                listed[0] = weight, functools.partial(rounded, stock_dtype(weight), convert)
        return found

    def model_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._have_stocks_weights()
        return super().model_state_dict(*args, **kwargs)

    def patch_weight_to_device(self, *args: Any, **kwargs: Any) -> Any:
        self._have_stocks_weights()
        return super().patch_weight_to_device(*args, **kwargs)

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        if packed_keys(self.model):
            raise InputError("A model with GGUF weights cannot be saved. Load its safetensors file to save it.")
        self._have_stocks_weights()
        with StandIns(integer_weights_to_save(self)).placed(True):
            return super().state_dict_for_saving(*args, **kwargs)

    def _have_stocks_weights(self) -> None:
        """For a node that reads them: in stock's dtypes, and loaded if the node has asked for that."""
        if self.is_weightless and not self.is_sampling:
            self.router.load_for_node(self)
            if weights := self.router.loaded.weights:
                weights.convert()


def _if_stock(wrapper: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
    is_stock = not getattr(executor.class_obj.current_patcher, "is_weightless", False)
    return wrapper(executor, *args, **kwargs) if is_stock else executor(*args, **kwargs)


def _prepare_sampling(executor: Any, patcher: Any, noise_shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(patcher, ParallelPatcher):
        return executor(patcher, noise_shape, conds, *args, **kwargs)
    if not patcher.is_sampling:
        WAYS.begin_run()
        patcher.controls = ()
    if patcher.retries_workers:
        patcher.stock_way, patcher.retries_workers = None, False
    patcher.stock_way = patcher.stock_way or patcher.router.way_of_changed_loras(patcher)
    if patcher.stock_way:
        vacate_workers(patcher.stock_way)
        return executor(patcher, noise_shape, conds, *args, **kwargs)
    # A node that cuts the latent into windows or tiles makes smaller calls of the model.
    if not {"context_handler", "model_function_wrapper"} & patcher.model_options.keys():
        require_small_latent(patcher.model.diffusion_model, noise_shape)
    if patcher.load_device.type != "cpu":
        # The first estimate is for the prompt and the negative prompt together, and the second for one of them.
        patcher.row_bytes = int(comfy.sampler_helpers.estimate_memory(patcher, noise_shape, conds)[1] / noise_shape[0])
    if patcher.router.can_take_controls:
        send_controls(patcher, conds)
    # The activations are on the workers, and the pool makes room for them.
    factor, patcher.model.memory_usage_factor = patcher.model.memory_usage_factor, 0
    patcher.is_preparing = True
    try:
        prepared = executor(patcher, noise_shape, conds, *args, **kwargs)
    finally:
        patcher.model.memory_usage_factor, patcher.is_preparing = factor, False
    patcher.companions = [*patcher.companions, *prepared[2]]
    return prepared


@functools.cache
def _class_over(stock_class: type) -> type:
    if stock_class is ModelPatcher:
        return ParallelPatcher
    return type(ParallelPatcher.__name__, (ParallelPatcher, stock_class), {"stock_class": stock_class})


def make_parallel(patcher: Any, router: Router) -> ParallelPatcher:
    """Turn a MODEL that no other node has seen into ours. Another pack's class keeps its own ways of loading."""
    patcher.__class__ = _class_over(patcher.__class__)
    patcher.router, patcher.made_by, patcher.size = router, running_node(), 0
    patcher.remove_wrappers_with_key("prepare_sampling", WRAPPER)
    patcher.add_wrapper_with_key("prepare_sampling", WRAPPER, _prepare_sampling)
    return patcher
