"""Sending each call of a model to the workers if that is exact, and else running it as stock."""

import functools
import logging
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import torch
from comfy_execution.utils import get_executing_context
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from ....dist_backend.errors import InputError, UnsupportedError
from ....dist_backend.planning.plan import Plan
from ....dist_backend.pool import ModelSpec
from ....dist_backend.pool.engine_caller import EngineCaller, StartAgainError
from ....dist_backend.pool.scheduler import TeamCall
from ...native.calls import USES_WEIGHTS, Overrides, Tree, arranged_as, tree_of
from ...native.client import PackCode, SharedStateError
from ...native.controls import with_controls
from ...native.fingerprints import tensors_in
from ...native.mirror.origins import is_foreign
from ..files.mapped_weights import MappedWeights
from ..remote import POOL
from ..sampling.sampling_group import SamplingGroup
from ..ways import STOCK, WAYS, WORKERS, Way, as_stock, patching_nodes
from .engine_model import EngineJob, EngineModel, batch_of, latent_of, lora_overrides
from .fallback import require_fitting_weights, require_stock_allowed
from .local_layers import LocalLayers
from .stand_ins import StandIns, grown_weights
from .token_limit import require_small_latent
from .verification import DISAGREES, VERDICTS, UnverifiedError, agree
from .weight_use import WeightUse


@dataclass
class Loaded:
    """What a loader knows of a model."""

    plan: Plan
    is_strict: bool
    # None if the model came from another loader.
    weights: MappedWeights | None
    # Makes the MODEL again, on other modules, for ComfyUI to load without dynamic VRAM.
    load_static: Callable[[], Any]


class Router:
    """Shared by a MODEL and its clones. The model refers to it only weakly, so both go when the last clone does."""

    def __init__(self, model: nn.Module, engine: EngineModel, loaded: Loaded) -> None:
        self._model, self._engine, self.loaded = model, engine, loaded
        self._layers = LocalLayers(model, self._before_layer)
        # The samplings that are running in step, if several are.
        self.group: SamplingGroup | None = None
        # While fast attention is being calibrated: by step, the sums that the workers have measured.
        self.sums: dict[int, torch.Tensor] | None = None
        self._active: Any = lambda: None
        self._tree: Tree = ()
        self._lora_overrides: Overrides = ()
        self._stand_ins, self._weight_use = StandIns(), WeightUse(self._before_weight_use)
        # The node that has had ComfyUI load the model for another purpose than sampling.
        self._loaded_by: object = None
        self._changed_loras: tuple[object, Way] | None = None
        # The layers that this run's steps have called in this process.
        self._called: set[str] | None = None
        self._is_taken = False
        self._usual_forward = type(model).forward
        if loaded.weights:
            self._layers.attach()

    def activate(self, patcher: Any) -> None:
        """Make this clone the one whose calls go to the workers. Its object patches are already in place."""
        self._active, self._tree = weakref.ref(patcher), tree_of(self._model)
        self._engine.share_weights(patcher, self._tree)
        self._layers.attach()
        vars(self._model)["_compiled_call_impl"] = functools.partial(_call, weakref.ref(self), weakref.ref(self._model))
        self._called, self._is_taken, self._lora_overrides = None, False, lora_overrides(patcher)
        self._loaded_by = None if patcher.is_preparing or patcher.is_sampling else get_executing_context()
        self.watch_weights(patcher, bool(self._loaded_by or patcher.is_sampling))

    def watch_weights(self, patcher: Any, is_watched: bool) -> None:
        self._weight_use.stop()
        if is_watched:
            ours = self.loaded.weights.views() if self.loaded.weights else ()
            with self._stand_ins.placed(False):
                self._weight_use.watch(self._model, (*ours, *tensors_in(patcher.patches)))

    @property
    def spec(self) -> ModelSpec:
        return self._engine.client.spec

    @property
    def can_take_controls(self) -> bool:
        return self._engine.takes_code and self.loaded.plan.stages == 1

    def is_active(self, patcher: Any) -> bool:
        return self._active() is patcher

    def deactivate(self, patcher: Any) -> None:
        if self._active() in (patcher, None):
            self._weight_use.stop()
            self._active, self._tree = lambda: None, ()
            vars(self._model).pop("_compiled_call_impl", None)
            if not self.loaded.weights:
                self._layers.detach()

    def begin_run(self, patcher: Any) -> None:
        self._stand_ins.drop()
        if self._model not in patcher.model.diffusion_model.modules():
            return self._fall_back(patcher, "another diffusion model in the place of the loader's")
        if patcher.load_device.type != management.get_torch_device().type:
            return self._fall_back(patcher, f"a node that has chosen the device {patcher.load_device} for the model")
        if outside := [key for key in patcher.patches if not key.startswith("diffusion_model.")]:
            return self._fall_back(patcher, f"a patch outside the transformer, on {outside[0]}")
        self._stand_ins = StandIns([*grown_weights(patcher), self._layers.stand_in()])
        self._stand_ins.place(True)
        self.watch_weights(patcher, True)

    def begin_step(self) -> None:
        self._called = set()

    def end_run(self) -> None:
        self._called = None
        self._stand_ins.drop()
        self._weight_use.stop()
        self._engine.end_run()
        POOL.rest()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Hooks on the model and its wrappers run here, and what they call in the end is sent to the workers."""
        model, patcher = self._model, self._active()
        if patcher is None:
            return model._call_impl(*args, **kwargs)
        # A replaced `forward` may only wrap the usual one, or may never call it.
        is_replaced = getattr(model.forward, "__func__", None) is not self._usual_forward or is_foreign(model.forward)
        # `_forward` is inside stock's wrappers, such as EasyCache. Without a mirror, only stock's code can be called.
        may_be_inner = not is_replaced or not self._engine.takes_code or self.loaded.plan.stages > 1
        name = "_forward" if may_be_inner and hasattr(model, "_forward") else "forward"

        def forward(*args: Any, **kwargs: Any) -> Any:
            with stub.placed(False), self._stand_ins.placed(False):
                return self._forward(patcher, name, args, kwargs)

        (stub := StandIns([(vars(model), name, forward)])).place(True)
        try:
            return model._call_impl(*args, **kwargs)
        finally:
            stub.drop()

    def _forward(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if patcher.stock_way is None:
            try:
                return self._on_workers(patcher, method, args, kwargs)
            except _NeedsStockError as error:
                self._fall_back(patcher, error.reason, batch_of(args, kwargs))
        return self._as_stock(patcher, method, args, kwargs)

    def _as_stock(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            given, named = with_controls(args, kwargs, lambda network, inputs: network(**inputs))
            return getattr(self._model, method)(*given, **named)
        except BaseException as error:
            # The fault was in the input, then, and the next prompt may well run on the workers.
            patcher.retries_workers = True
            if isinstance(error, RuntimeError):
                require_fitting_weights(patcher, self._engine.client.spec.path, error)
            raise

    def _on_workers(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        require_small_latent(self._model, latent_of(args, kwargs).shape)
        if torch.is_grad_enabled() and self._wants_gradients(patcher, (*args, *kwargs.values())):
            raise _NeedsStockError("a call that needs gradients")
        if self._weight_use.is_written_through_a_view():
            raise _NeedsStockError(USES_WEIGHTS)
        if _has_pack_mode():
            raise _NeedsStockError("a patch that takes over all of torch's operations")
        if not self._is_taken:
            self._engine.take(patcher, self._tree, self._lora_overrides)
            self._is_taken = True
        try:
            result = self._on_engine(patcher, method, args, kwargs)
        except UnsupportedError as error:
            logging.info("Parallel DiT: the workers met %s", error)
            raise _NeedsStockError(error.things[0]) from None
        client = self._engine.client
        assert client.trace is not None
        if patcher.stock_way is None:
            counts = client.trace.gathers_in_a_block, client.trace.reasons, client.trace.replayed_blocks
            WAYS.report(Way(WORKERS, None, None, *counts, client.left_out))
        return result

    def _on_engine(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        job, code = self._engine.job(patcher, method, args, kwargs), PackCode()
        try:
            result = self._run(job)
        except UnverifiedError as error:
            code = error.code
        if code:
            result = self._verify(patcher, job, code, functools.partial(self._as_stock, patcher, method, args, kwargs))
        if self.sums is not None and (sums := self._engine.client.measured) is not None:
            step = job.sent.shortcuts.step or 0
            self.sums[step] = self.sums.get(step, 0) + sums
        return result

    def _verify(self, patcher: Any, job: EngineJob, code: PackCode, run_here: Callable[[], Any]) -> Any:
        """Make the call both ways. Stock's result and its side effects are the ones that are kept."""
        ours, nodes, tree = self._engine.try_out(job.sent), patching_nodes(patcher), self._tree
        way = as_stock(patcher, DISAGREES, nodes)
        self._engine.end_run()
        try:
            self._load_here(patcher, way, job.sent.call.batch, is_for_good=False)
            result = run_here()
        except torch.OutOfMemoryError:
            logging.warning("Parallel DiT: %s could not be checked against stock, which ran out of memory.", nodes)
            result = None
            VERDICTS.waive(code, job.sent.activation_bytes)
        else:
            VERDICTS.record(code, agree(result, *ours))
        if VERDICTS.has_disagreed(code):
            self._require_stock_allowed(way)
            self._engine.unload()
            patcher.retries_workers = False
            WAYS.report(way)
            return result
        with arranged_as(tree):
            patcher.unload_here()
            if patcher.is_sampling:
                self.begin_run(patcher)
        if result is None:
            self._engine.take(patcher, self._tree, self._lora_overrides)
            return self._run(job)
        logging.info("Parallel DiT: the workers give stock's result with %s.", nodes)
        return result

    def _wants_gradients(self, patcher: Any, arguments: tuple[Any, ...]) -> bool:
        tensors = (*tree_leaves(arguments), *self._model.parameters())
        is_trained = patcher.injections or patcher.weight_wrapper_patches
        return bool(is_trained) or any(isinstance(each, torch.Tensor) and each.requires_grad for each in tensors)

    def _run(self, job: EngineJob) -> Any:
        # One member of a group calibrates for all, while the others wait for their turn.
        result = self.group.ask(job) if self.group and self.sums is None else self.run_each([job])[0]
        if isinstance(result, UnsupportedError):
            # A new error, since this one's traceback would keep the model alive until garbage is next collected.
            raise UnsupportedError(str(result), result.things)
        return result

    def run_each(self, jobs: list[EngineJob]) -> list[Any]:
        """Each job's result, or the `UnsupportedError` for its own sampling to act on."""
        try:
            with self._stand_ins.placed(False):
                return self._engine.run_each(jobs, is_alone=self.group is None)
        except UnsupportedError as error:
            return [UnsupportedError(str(error), error.things)] * len(jobs)
        except UnverifiedError:
            if self.group:
                raise SharedStateError from None
            raise

    @property
    def client(self) -> EngineCaller:
        return self._engine.client

    def start(self, job: EngineJob, team: int) -> TeamCall | None:
        """As `EngineModel.start`. `run_each` then meets whatever has kept it from starting."""
        with self._stand_ins.placed(False), suppress(UnsupportedError, UnverifiedError, StartAgainError):
            return self._engine.start(job, team)
        return None

    def wait(self, calls: Sequence[TeamCall]) -> tuple[TeamCall, Any] | None:
        return self._engine.wait(calls)

    def _fall_back(self, patcher: Any, reason: str, batch: int = 1) -> None:
        """`batch` is that of the call under way, which ComfyUI can no longer split to fit."""
        if patcher.stock_way:
            return
        if self.group:
            raise SharedStateError
        self._require_stock_allowed(way := as_stock(patcher, reason, patching_nodes(patcher)))
        self._engine.unload()
        WAYS.report(way)
        self._load_here(patcher, way, batch, is_for_good=True)
        self._changed_loras = (patcher.patches_uuid, way) if reason == USES_WEIGHTS and patcher.patches else None

    def way_of_changed_loras(self, patcher: Any) -> Way | None:
        """A change to a weight with a LoRA in it lasts while the model stays loaded, so that has to go on as stock."""
        uuid, way = self._changed_loras or (None, None)
        return way if patcher.patches_uuid == uuid == patcher.model.current_weight_patches_uuid else None

    def _require_stock_allowed(self, way: Way) -> None:
        require_stock_allowed(way, self.loaded.plan, self.loaded.is_strict, management.module_size(self._model))

    def _load_here(self, patcher: Any, way: Way, batch: int, is_for_good: bool) -> None:
        self._weight_use.stop()
        self._stand_ins.drop()
        POOL.vacate(math.inf)
        patcher.stock_way, patcher.retries_workers = way, not is_for_good
        with arranged_as(self._tree):
            patcher.load_here(batch)

    def load_for_node(self, patcher: Any) -> None:
        """If the running node has had ComfyUI load this clone, do load it, since the node now goes to its weights."""
        if self.is_active(patcher) and self._loaded_by and self._loaded_by == get_executing_context():
            way = Way(STOCK, "a node that uses the model's weights itself")
            self._load_here(patcher, way, batch=0, is_for_good=False)

    def _before_weight_use(self) -> None:
        if (patcher := self._active()) and patcher.is_sampling:
            self._fall_back(patcher, USES_WEIGHTS)
        elif patcher:
            self.load_for_node(patcher)

    def hand_over(self) -> None:
        """Leave the model as the stock loader's would be, for a clone to load it in this process."""
        self._weight_use.stop()
        self._active, self._tree = lambda: None, ()
        vars(self._model).pop("_compiled_call_impl", None)
        self._layers.detach()
        if self.loaded.weights:
            self.loaded.weights.convert()

    def _before_layer(self, name: str) -> Any:
        if (patcher := self._active()) is not None and self._called is not None:
            self._called.add(name)
            if 2 * len(self._called) > len(self._layers.layers):
                self._fall_back(patcher, "code that runs the model's layers itself, and never calls the model")
        return patcher


class _NeedsStockError(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def _has_pack_mode() -> bool:
    modes = (*torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return any(map(is_foreign, modes))


def _call(router: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return found.call(args, kwargs) if (found := router()) else model()._call_impl(*args, **kwargs)
