"""A model on the workers: a clone's weights and a call's arguments, as the workers need them."""

import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....dist_backend.planning.config import LOSSY_KERNELS
from ....dist_backend.pool.engine_caller import Job
from ....dist_backend.pool.scheduler import TeamCall
from ....dist_backend.weights.header import short_name
from ...native.calls import Call, Overrides, Randomness, Tree, Weights, autocast_dtype, tree_of, weights_in
from ...native.client import EngineClient, PackCode
from ...native.fingerprints import tensors_in
from ...native.shared_weights import share
from ..jobs import FAST_ATTENTION, STEP_CACHES, shortcuts_for
from ..remote import hold_open, prepare_workers
from .control_hints import without_vaes
from .model_code import ModelCode, lora_code
from .verification import VERDICTS, with_other_last_bits

# Where TorchCompileModel leaves its settings.
COMPILE_SETTINGS = "torch_compile_kwargs"
# These have been run by the time that the model is called, or are run after it.
_OUTER_WRAPPERS = (
    "outer_sample",
    "prepare_sampling",
    "sampler_sample",
    "predict_noise",
    "calc_cond_batch",
    "apply_model",
)
# It has the model page its next block in ahead, through comfy-aimdo, which the workers do not use.
_PREFETCH = "prefetch_dynamic_vbars"
_CHANGED_FOR_THE_CALL = ("wrappers", "callbacks", "patches", _PREFETCH)
_PLAIN = (bool, int, float, str)
# What our own patcher notes on a MODEL. A change to these must not load the weights again.
_OURS = ("made_by", "row_bytes", "retries_workers", "is_preparing")


class EngineJob(NamedTuple):
    sent: Job
    # The caller's own `transformer_options`, which get what the model writes into its copy.
    options: dict[str, Any]


class EngineModel:
    # Whether a pack's code can be sent to the workers.
    takes_code = True

    def __init__(self, model: nn.Module, code: ModelCode, client: EngineClient) -> None:
        self.client, self._model, self._code = client, model, code
        self._weights: Weights | None = None
        self._made_from: tuple[Any, ...] = ()
        self._patcher: Any = lambda: None
        self._hook_patches: dict[tuple[Any, ...], dict[str, list[Any]]] = {}
        hold_open(self, client.spec)

    def share_weights(self, patcher: Any, tree: Tree) -> None:
        """Call this as the clone is loaded, before anything watches its weights."""
        others = tree_of(*_other_models(patcher))
        patches = tensors_in([patcher.patches, patcher.hook_patches])
        if self.takes_code:
            share((*weights_in(tree + others), *patches), short_name(self.client.spec.path))

    def take(self, patcher: Any, tree: Tree, overrides: Overrides) -> None:
        """Have the next calls use this clone's weights, given its modules and the LoRAs' code as it was loaded."""
        self._take_settings(patcher)
        others = _other_models(patcher)
        tree += tree_of(*others)
        is_dynamic, dtype, wrappers = (
            patcher.is_dynamic(),
            patcher.model.manual_cast_dtype,
            patcher.weight_wrapper_patches,
        )
        loading = patcher.stock_class, () if is_dynamic else _settings_of(patcher), is_dynamic
        made_from = (
            patcher.patches_uuid,
            tree,
            dtype,
            loading,
            dict(wrappers),
            [(*each[:2], id(each[2])) for each in overrides],
        )
        if self._weights is None or made_from != self._made_from:
            patches = {key: list(each) for key, each in patcher.patches.items()}
            self._weights = Weights(self._model, others, tree, patches, dict(wrappers), dtype, *loading, overrides)
            self._made_from = made_from

    def _take_settings(self, patcher: Any) -> None:
        if self._patcher() is not patcher:
            self._patcher = weakref.ref(patcher)
            self.client.note_new_patches()
        self.client.patched_weights, self.client.dtype = len(patcher.patches), patcher.model.get_dtype_inference()
        backend = patcher.model_options.get(COMPILE_SETTINGS, {}).get("backend")
        self.client.plan = replace(self.client.plan, compile=backend)

    def job(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EngineJob:
        options = options_in(args, kwargs)
        outer = (*_OUTER_WRAPPERS, *["diffusion_model"] * (method != "forward"))
        sent = {name: each for name, each in options.items() if name != "easycache" or method == "forward"}
        sent = {name: each for name, each in sent.items() if name not in (STEP_CACHES, FAST_ATTENTION)}
        sent["wrappers"] = {name: each for name, each in options.get("wrappers", {}).items() if name not in outer}
        sent["callbacks"] = {name: each for name, each in options.get("callbacks", {}).items() if name[:3] != "on_"}
        if "patches" in sent:
            sent["patches"] = without_vaes(sent["patches"], latent_of(args, kwargs))
        if sent.get(_PREFETCH):
            sent[_PREFETCH] = False
        args = tuple(sent if each is options else each for each in args)
        named = tuple((name, sent if each is options else each) for name, each in kwargs.items())
        batch, randomness = batch_of(args, kwargs), Randomness.read(patcher.load_device)
        overrides = *self._code.overrides(), *lora_overrides(patcher)
        surroundings = overrides, randomness, autocast_dtype(patcher.load_device), logging.getLogger().level
        call = Call(method, args, named, sent, batch, self._hooks(patcher), *surroundings)
        # Some guidance runs a conditioning again, with some blocks replaced.
        replaced = [list(each) for each in options.get("patches_replace", {}).values()]
        shortcuts = shortcuts_for(options, sorted(kwargs), replaced, list(options.get("patches", {})))
        if options.get("context_window") is not None:
            # With no name it keeps no stale keys, which would be those of another window.
            shortcuts = replace(shortcuts, conditioning="")
        return EngineJob(Job(call, shortcuts, batch * patcher.row_bytes), options)

    def _hooks(self, patcher: Any) -> dict[str, list[Any]] | None:
        if (hooks := patcher.current_hooks) is None:
            return None
        if (key := tuple((each.hook_ref, each.strength) for each in hooks.hooks)) not in self._hook_patches:
            self._hook_patches[key] = patcher.get_combined_hook_patches(hooks)
        return self._hook_patches[key] or None

    def run_each(self, jobs: Sequence[EngineJob], is_alone: bool) -> list[Any]:
        assert self._weights is not None
        prepare_workers(self.client.plan)
        results = self.client.call_each(self._weights, [job.sent for job in jobs], self._admitting(jobs), is_alone)
        for (call, _, _), options in jobs:
            options.update({name: each for name, each in call.options.items() if name not in _CHANGED_FOR_THE_CALL})
        return results

    def _admitting(self, jobs: Sequence[EngineJob]) -> Callable[[PackCode], None]:
        return functools.partial(VERDICTS.admit, type(self._model), max(job.sent.activation_bytes for job in jobs))

    def start(self, job: EngineJob, team: int) -> TeamCall | None:
        """Have one team begin it. None if it has to go through `run_each`."""
        assert self._weights is not None
        return self.client.start(self._weights, job.sent, team, self._admitting([job]))

    def wait(self, calls: Sequence[TeamCall]) -> tuple[TeamCall, Any] | None:
        """One of them with its result. None if all have to go through `run_each`."""
        return self.client.wait(calls)

    def try_out(self, job: Job) -> list[Any]:
        """The workers' exact result, and theirs with other last bits in the latent. Nothing is changed."""
        assert self._weights is not None
        kernel = "auto" if self.client.plan.kernel in LOSSY_KERNELS else self.client.plan.kernel
        exact = job._replace(shortcuts=replace(job.shortcuts, conditioning="", approximations=None))
        jobs = [exact, exact._replace(call=with_other_last_bits(job.call))]
        # The call as it was asked for fills the caches, which are then as in any later run.
        return self.client.try_each(self._weights, jobs + [job] * bool(job.shortcuts.approximations), kernel)[:2]

    def end_run(self) -> None:
        self._hook_patches = {}
        self.client.end_run()

    def unload(self) -> None:
        self.end_run()
        self.client.unload()


def _other_models(patcher: Any) -> tuple[nn.Module, ...]:
    return tuple(each.model for each in (*patcher.stock_class.model_patches_models(patcher), *patcher.controls))


def lora_overrides(patcher: Any) -> Overrides:
    return lora_code().overrides() if patcher.patches or patcher.hook_patches else ()


def _settings_of(patcher: Any) -> tuple[tuple[str, Any], ...]:
    """The plain attributes that another pack's class has added to a MODEL, and stock's one that loading reads."""
    usual = vars(ModelPatcher(nn.Module(), patcher.load_device, patcher.offload_device))
    own = ((name, each) for name, each in vars(patcher).items() if name not in usual and name not in _OURS)
    return *(each for each in own if type(each[1]) in _PLAIN), ("force_cast_weights", patcher.force_cast_weights)


def latent_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Of video and audio, the video."""
    x = args[0] if args else kwargs["x"]
    return x if isinstance(x, torch.Tensor) else x[0]


def batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return len(latent_of(args, kwargs))


def options_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's `transformer_options`, which each model takes in another place."""
    given = (each for each in args if isinstance(each, dict) and {_PREFETCH, "sigmas"} & each.keys())
    return kwargs["transformer_options"] if "transformer_options" in kwargs else next(given, {})
