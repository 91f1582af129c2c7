"""Choosing the way for each call of a model: the family engine if it is exact, else the ComfyUI engine, else stock."""

import functools
import logging
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import comfy.model_management as management
import torch
from comfy_execution.utils import get_executing_context
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from ....dist_backend.errors import InputError, UnsupportedError
from ....dist_backend.planning.plan import Plan
from ....dist_backend.pool import Job, ModelSpec
from ....dist_backend.protocol.codec import map_leaves
from ...native.calls import USES_WEIGHTS, Overrides, Tree, arranged_as, tree_of
from ...native.client import PackCode, SharedStateError
from ...native.fingerprints import tensors_in
from ...native.mirror.origins import is_foreign
from ..compat import refusal
from ..families.family_model import FamilyModel
from ..families.forward_spec import forward_name
from ..files.mapped_weights import MappedWeights
from ..remote import POOL, RemoteModel, prepare_workers
from ..sampling.sampling_group import SamplingGroup
from ..ways import COMFYUI, FAMILY, STOCK, WAYS, Way, as_stock, patching_nodes
from .engine_model import EngineJob, EngineModel, batch_of, latent_of, lora_overrides
from .fallback import require_fitting_weights, require_stock_allowed
from .local_layers import LocalLayers
from .stand_ins import StandIns, grown_weights
from .token_limit import require_small_latent
from .verification import DISAGREES, VERDICTS, UnverifiedError, agree
from .weight_use import WeightUse


@dataclass
class Engines:
    """What a loader has made of a model. In place of an engine that cannot run it at all, there is the reason."""

    plan: Plan
    is_strict: bool
    family: FamilyModel | str
    engine: EngineModel | str
    # None if the model came from another loader.
    weights: MappedWeights | None
    # Makes the MODEL again, on other modules, for ComfyUI to load without dynamic VRAM.
    load_static: Callable[[], Any]
    # False for a file that only the workers can read, whose model here has shapes and no values.
    has_values: bool = True


class Router:
    """Shared by a MODEL and its clones. The model refers to it only weakly, so both go when the last clone does."""

    def __init__(self, model: nn.Module, engines: Engines) -> None:
        self._model, self.engines, self._layers = model, engines, LocalLayers(model, self._before_layer)
        self.family = engines.family if isinstance(engines.family, FamilyModel) else None
        self._engine = engines.engine if isinstance(engines.engine, EngineModel) else None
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
        # Why this run has left the family engine, and the layers that its steps have called in this process.
        self._not_family: list[str] = []
        self._called: set[str] | None = None
        self._is_taken = False
        self._usual_forward = type(model).forward
        if engines.weights:
            self._layers.attach()

    def activate(self, patcher: Any) -> None:
        """Make this clone the one whose calls go to the workers. Its object patches are already in place."""
        self._active, self._tree = weakref.ref(patcher), tree_of(self._model)
        self._layers.attach()
        vars(self._model)["_compiled_call_impl"] = functools.partial(_call, weakref.ref(self), weakref.ref(self._model))
        with self._stand_ins.placed(False):
            self._not_family = self.family.take(patcher) if self.family else [str(self.engines.family)]
        self._called, self._is_taken, self._lora_overrides = None, False, lora_overrides(patcher)
        self._loaded_by = None if patcher.is_preparing or patcher.is_sampling else get_executing_context()
        self.watch_weights(patcher, bool(self._loaded_by or patcher.is_sampling))

    def watch_weights(self, patcher: Any, is_watched: bool) -> None:
        self._weight_use.stop()
        if is_watched:
            ours = self.engines.weights.views() if self.engines.weights else ()
            with self._stand_ins.placed(False):
                self._weight_use.watch(self._model, (*ours, *tensors_in(patcher.patches)))

    @property
    def remote(self) -> RemoteModel | None:
        """The family's model, if that is what the active clone is expected to run on."""
        return self.family.remote if self.family and not self._not_family else None

    @property
    def spec(self) -> ModelSpec:
        return self._engine.client.spec if self._engine else cast(FamilyModel, self.family).remote.spec

    def is_active(self, patcher: Any) -> bool:
        return self._active() is patcher

    def deactivate(self, patcher: Any) -> None:
        if self._active() in (patcher, None):
            self._weight_use.stop()
            self._active, self._tree = lambda: None, ()
            vars(self._model).pop("_compiled_call_impl", None)
            if not self.engines.weights:
                self._layers.detach()

    def begin_run(self, patcher: Any) -> None:
        if self._not_family and not self.engines.has_values:
            raise refusal(self._not_family)
        self._stand_ins.drop()
        if self._model not in patcher.model.diffusion_model.modules():
            return self._fall_back(patcher, "another diffusion model in the place of the loader's")
        if outside := [key for key in patcher.patches if not key.startswith("diffusion_model.")]:
            return self._fall_back(patcher, f"a patch outside the transformer, on {outside[0]}")
        names = self.family.entry_points if self.family and not self._not_family else ()
        methods = ((vars(self._model), name, functools.partial(self._entry_point, name)) for name in names)
        self._stand_ins = StandIns([*methods, *grown_weights(patcher), self._layers.stand_in()])
        self._stand_ins.place(True)
        self.watch_weights(patcher, True)

    def begin_step(self) -> None:
        self._called = set()

    def end_run(self) -> None:
        self._called = None
        self._stand_ins.drop()
        self._weight_use.stop()
        if self._engine:
            self._engine.end_run()
        POOL.rest()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Hooks on the model and its wrappers run here, and what they call in the end is sent to the workers."""
        model, patcher, plan = self._model, self._active(), self.engines.plan
        if patcher is None:
            return model._call_impl(*args, **kwargs)
        # A replaced `forward` may only wrap the usual one, or may never call it.
        is_replaced = getattr(model.forward, "__func__", None) is not self._usual_forward or is_foreign(model.forward)
        needs_family = not self._engine or plan.stages > 1 or plan.machines
        name = "forward" if is_replaced and not needs_family else forward_name(model)

        def forward(*args: Any, **kwargs: Any) -> Any:
            with stub.placed(False), self._stand_ins.placed(False):
                if is_replaced and name == "forward":
                    self._not_family = self._not_family or ["a replaced forward"]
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
            return getattr(self._model, method)(*args, **kwargs)
        except BaseException as error:
            # The fault was in the input, then, and the next prompt may well run on the workers.
            patcher.retries_workers = True
            if self._engine and isinstance(error, RuntimeError):
                require_fitting_weights(patcher, self._engine.client.spec.path, error)
            raise

    def _on_workers(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        require_small_latent(self._model, latent_of(args, kwargs).shape)
        if torch.is_grad_enabled() and self._wants_gradients(patcher, (*args, *kwargs.values())):
            raise _NeedsStockError("a call that needs gradients")
        if self._weight_use.is_written_through_a_view():
            raise _NeedsStockError(USES_WEIGHTS)
        if _has_pack_mode():
            raise _NeedsStockError("a mode that takes over torch's operations")
        if self.family and not self._not_family:
            try:
                job, options, device = self.family.job(args, kwargs)
                result = self._on_family(job, options)
            except UnsupportedError as error:
                self._leave_family(error)
            else:
                WAYS.report(Way(FAMILY))
                return map_leaves(lambda tensor: tensor.to(device), result)
        reason = "; ".join(self._not_family)
        if not self.engines.has_values:
            raise refusal(self._not_family)
        if self._engine is None:
            raise _NeedsStockError(f"{reason}, {self.engines.engine}")
        if not self._is_taken:
            self._engine.take(patcher, self._tree, self._lora_overrides)
            self._is_taken = True
        try:
            result = self._on_engine(patcher, method, args, kwargs)
        except UnsupportedError as error:
            logging.info("Parallel DiT: the ComfyUI engine met %s", error)
            raise _NeedsStockError(error.things[0]) from None
        client = self._engine.client
        assert client.trace is not None
        if patcher.stock_way is None:
            counts = client.trace.gathers_in_a_block, client.trace.reasons, client.trace.replayed_blocks
            WAYS.report(Way(COMFYUI, reason, self._nodes_behind(patcher), *counts, client.left_out))
        return result

    def _on_engine(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._engine is not None
        job, code = self._engine.job(patcher, method, args, kwargs), PackCode()
        try:
            result = self.run(job)
        except UnverifiedError as error:
            code = error.code
        if code:
            result = self._verify(patcher, job, code, functools.partial(self._as_stock, patcher, method, args, kwargs))
        self._note_sums(job.sent.shortcuts.step or 0, self._engine.client.measured)
        return result

    def _on_family(self, job: Job, options: dict[str, Any]) -> Any:
        assert self.family is not None
        if override := self.family.remote.override:
            return override(job, options)
        if self.sums is None:
            return self.run(job)
        result, sums = self.family.remote.measure(job)
        self._note_sums(job.step, sums)
        return result

    def _note_sums(self, step: int, sums: torch.Tensor | None) -> None:
        if self.sums is not None and sums is not None:
            self.sums[step] = self.sums.get(step, 0) + sums

    def _verify(self, patcher: Any, job: EngineJob, code: PackCode, run_here: Callable[[], Any]) -> Any:
        """Make the call both ways. Stock's result and its side effects are the ones that are kept."""
        assert self._engine is not None
        ours, nodes, tree = self._engine.try_out(job.sent), self._nodes_behind(patcher), self._tree
        way, left_for = as_stock(patcher, DISAGREES, nodes), self._not_family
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
        self._not_family = self._not_family or left_for
        if result is None:
            self._engine.take(patcher, self._tree, self._lora_overrides)
            return self.run(job)
        logging.info("Parallel DiT: the workers give stock's result with %s.", nodes)
        return result

    def _nodes_behind(self, patcher: Any) -> str | None:
        is_in_the_call = {each.startswith(("the input", "what the")) for each in self._not_family} == {True}
        return patching_nodes(patcher, self.family is not None and not is_in_the_call)

    def _wants_gradients(self, patcher: Any, arguments: tuple[Any, ...]) -> bool:
        tensors = (*tree_leaves(arguments), *self._model.parameters())
        is_trained = patcher.injections or patcher.weight_wrapper_patches
        return bool(is_trained) or any(isinstance(each, torch.Tensor) and each.requires_grad for each in tensors)

    def _leave_family(self, error: UnsupportedError) -> None:
        if not self.engines.has_values:
            raise error
        self._not_family = error.things

    def _entry_point(self, name: str, *args: Any, **kwargs: Any) -> Any:
        assert self.family is not None
        try:
            return self.family.entry_point(name, *args, **kwargs)
        except UnsupportedError as error:
            self._leave_family(error)
        with self._stand_ins.placed(False):
            return getattr(self._model, name)(*args, **kwargs)

    def run(self, job: Any) -> Any:
        if isinstance(result := self.group.ask(job) if self.group else self.run_each([job])[0], UnsupportedError):
            # A new error, since this one's traceback would keep the model alive until garbage is next collected.
            raise UnsupportedError(str(result), result.things)
        return result

    def run_each(self, jobs: list[Any]) -> list[Any]:
        """Each job's result, or the `UnsupportedError` for its own sampling to act on."""
        if len(kinds := {isinstance(each, EngineJob) for each in jobs}) > 1:
            return [self.run_each([each])[0] for each in jobs]
        try:
            if self._engine and kinds.pop():
                with self._stand_ins.placed(False):
                    return self._engine.run_each(jobs, is_alone=self.group is None)
            assert self.family is not None
            prepare_workers((remote := self.family.remote).plan)
            return POOL.call_each(remote.spec, remote.plan, jobs, remote.patches)
        except UnsupportedError as error:
            return [UnsupportedError(str(error), error.things)] * len(jobs)
        except UnverifiedError:
            if self.group:
                raise SharedStateError from None
            raise

    def _fall_back(self, patcher: Any, reason: str, batch: int = 1) -> None:
        """`batch` is that of the call under way, which ComfyUI can no longer split to fit."""
        if patcher.stock_way:
            return
        if not self.engines.has_values:
            raise refusal([reason])
        if self.group:
            raise SharedStateError
        self._require_stock_allowed(way := as_stock(patcher, reason, self._nodes_behind(patcher)))
        if self._engine:
            self._engine.unload()
        WAYS.report(way)
        self._load_here(patcher, way, batch, is_for_good=True)
        self._changed_loras = (patcher.patches_uuid, way) if reason == USES_WEIGHTS and patcher.patches else None

    def way_of_changed_loras(self, patcher: Any) -> Way | None:
        """A change to a weight with a LoRA in it lasts while the model stays loaded, so that has to go on as stock."""
        uuid, way = self._changed_loras or (None, None)
        return way if patcher.patches_uuid == uuid == patcher.model.current_weight_patches_uuid else None

    def _require_stock_allowed(self, way: Way) -> None:
        require_stock_allowed(way, self.engines.plan, self.engines.is_strict, management.module_size(self._model))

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
        elif patcher and self.engines.has_values:
            self.load_for_node(patcher)

    def hand_over(self) -> None:
        """Leave the model as the stock loader's would be, for a clone to load it in this process."""
        self._weight_use.stop()
        self._active, self._tree = lambda: None, ()
        vars(self._model).pop("_compiled_call_impl", None)
        self._layers.detach()
        if self.engines.weights:
            self.engines.weights.convert()

    def _before_layer(self, name: str) -> Any:
        if not self.engines.has_values:
            raise refusal([f"a node that calls the layer {name} itself"])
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
