"""Wrappers that a worker puts round each block and each attention, so that a family's code need not know of ranks."""

import functools
import inspect
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..accel.step_cache import Carried
from ..attention.kernels import Kernel
from ..errors import InputError
from ..models.families.attention import Processor
from ..models.families.record import AttentionStreams, Project, modules_like
from ..parallel.projections import Projections
from ..planning.approximations import AttentionMethod
from ..weights.store.linear import fused_in
from .forward_context import ForwardContext
from .loader import BuiltModel, blocks_of


class ModelHooks:
    """Installs the hooks on a model, and holds what they share."""

    # Set during a pass. `reset` drops it, because it may hold a transfer's buffers.
    context: ForwardContext

    def __init__(self, model: BuiltModel) -> None:
        self.family, self.own_blocks, module = model.family, model.own_blocks, model.module
        self.attentions: list[AttentionHook] = []
        self.running: AttentionHook | None = None
        for pattern, streams in self.family.attention.items():
            for name, child in modules_like(module, pattern).items():
                self.attentions.append(hook := AttentionHook(name, child, streams, self))
                module.set_submodule(name, hook)
        split = set(self.family.split)
        main = [hook for hook in self.attentions if set(hook.streams.queries) == set(hook.streams.keys) == split]
        for number, hook in enumerate(main):
            hook.layer = number
        blocks = blocks_of(self.family, module)
        self.block_count = len(blocks)
        for number, (name, block) in enumerate(blocks.items()):
            module.set_submodule(name, BlockHook(name, block, number, self))

    def reset(self) -> None:
        self.running = None
        vars(self).pop("context", None)

    def on_attention(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        """Takes the place of `scaled_dot_product_attention`. A call from an unlisted module could not be split."""
        if self.running is None:
            raise RuntimeError(f"{self.family.name} attends in a module that its record does not list.")
        return self.running.attend_across_workers(q, k, v, bias)


class AttentionHook(nn.Module):
    """Records that its attention module is running, so that the intercepted call knows which token streams it has."""

    def __init__(self, name: str, attention: nn.Module, streams: AttentionStreams, hooks: ModelHooks) -> None:
        super().__init__()
        self.name, self.attention, self.streams, self._hooks = name, attention, streams, hooks
        # This attention's index among the self-attentions over all the split streams, if it is one of them.
        self.layer: int | None = None
        self._has_attended = False
        self._projections = Projections(attention)
        vars(attention).update(on_ready=self.on_ready, on_hidden_state=self._on_hidden_state)
        processor: Any = getattr(attention, "processor", None)
        self._run = functools.partial(processor, attention) if isinstance(processor, Processor) else attention.__call__

    def enter(self) -> None:
        # A module's own `__setattr__` is slow.
        self._hooks.running, vars(self)["_has_attended"] = self, False

    def on_ready(self, role: str, tensor: Tensor) -> None:
        self._hooks.context.attention.send_early(self.streams, role, self._rows(tensor))

    def _on_hidden_state(self, project: Project, tokens: Sequence[Tensor], rope: Tensor | None) -> Tensor | None:
        context, streams = self._hooks.context, self.streams
        kernel = context.kernels[streams]
        out = context.attention.from_hidden_state(streams, kernel, self._projections, project, tokens, rope)
        vars(self)["_has_attended"] = out is not None
        return out if out is None else self._guided(out).flatten(2)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        context = self._hooks.context
        if not (context.approximations.broadcast or context.approximations.methods):
            return self._compute(args, kwargs)
        method, is_cross = self._method(), self.streams.queries != self.streams.keys
        every = (context.approximations.broadcast or (1, 1))[is_cross]
        most_uses = math.inf if AttentionMethod.SHARE in method else every
        keep = every > 1 or AttentionMethod.KEEP_OUTPUT in method
        return context.state.broadcast.get_or_compute(self.name, most_uses, keep, lambda: self._compute(args, kwargs))

    # torch's `__call__` would only look for forward hooks, of which it has none.
    __call__ = forward

    def _compute(self, args: Any, kwargs: Any) -> Any:
        self.enter()
        out = self._run(*args, **kwargs)
        if not self._has_attended:
            # The module's own attention would have seen only this worker's tokens.
            raise RuntimeError(f"{self.name} attended without scaled_dot_product_attention, so it cannot be split.")
        self._hooks.running = None
        return out

    def attend_across_workers(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        context, vars(self)["_has_attended"] = self._hooks.context, True
        kernel = context.kernels[self.streams]
        if context.approximations.window and self.layer is not None:
            kernel = self._with_fast_attention(kernel, self.layer)
        out = context.attention.attend(self.streams, kernel, self._rows(q), self._rows(k), self._rows(v), bias)
        return self._guided(out if out.shape[0] == q.shape[0] else out.repeat(2, 1, 1, 1))

    def _guided(self, out: Tensor) -> Tensor:
        context = self._hooks.context
        if context.nag and self.layer is not None:
            # NAG acts on the last stream, which is the picture.
            count = context.layout.counts(self.streams.queries[-1:])[context.layout.groups.sequence_rank]
            context.nag.apply(out[:, -max(1, count) :])
        return out

    def _method(self) -> AttentionMethod:
        methods = self._hooks.context.approximations.methods
        return AttentionMethod(methods[self.layer] if methods and self.layer is not None else 0)

    def _rows(self, tensor: Tensor) -> Tensor:
        """Only the prompt's half of the batch, where fast attention gives the negative prompt the same result."""
        half = self._hooks.context.approximations.prompt_half
        return tensor.chunk(2)[half] if half is not None and AttentionMethod.CFG in self._method() else tensor

    def _with_fast_attention(self, kernel: Kernel, layer: int) -> Kernel:
        context = self._hooks.context
        windows, settings = context.state.windows, context.approximations
        if not context.has_begun_windows:
            windows.begin(settings.window or 0, settings.prompt_half, context.layout.in_order(self.streams.keys))
            context.has_begun_windows = True

        # There is no ring under fast attention, so nothing reads a log-sum-exp.
        def windowed(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
            if settings.methods is not None:
                return windows.compute(layer, self._method(), kernel, q, k, v), None
            out, sums = windows.measure(layer, kernel, q, k, v)
            context.measured[layer] = context.measured.get(layer, 0) + sums
            return out, None

        return windowed


def run_eagerly(block: nn.Module, args: Any, kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


class BlockHook(nn.Module):
    """Wraps a block: checks for a cancel, adds ControlNet residuals, applies the step cache, and links pipeline stages.

    Every stage runs the model's whole forward. A block that belongs to another stage returns what it was given.
    """

    def __init__(self, name: str, block: nn.Module, number: int, hooks: ModelHooks) -> None:
        super().__init__()
        self.name, self.block, self._number, self._hooks = name, block, number, hooks
        self._bind, self._fused = inspect.signature(block.forward).bind, fused_in(block)
        # So that `_compute` runs inside the forward hooks that fetch the block's weights.
        block.forward = self._compute  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        number, own, context, out = self._number, self._hooks.own_blocks, self._hooks.context, None
        activity = f"in block {number + 1} of {self._hooks.block_count}"
        wanted = context.checkpoint(activity, number in own) and number in own
        if wanted and (context.fetches_cached_blocks or not context.uses_cached_blocks):
            with torch.profiler.record_function(f"block {number + 1}") if context.is_traced else nullcontext():
                out = self.block(*args, **kwargs)
            # An attention that was not computed leaves its rows of a fused layer untaken.
            for fused in self._fused:
                fused.forget()
        results = self._given(args, kwargs) if out is None else list(out) if isinstance(out, tuple) else [out]
        if wanted and self.name in context.residuals and not context.uses_cached_blocks:
            results = self._with_residual(results, context.residuals[self.name])
        if (threshold := context.approximations.first_block) is not None:
            if number == 0:
                context.uses_cached_blocks = self._may_use_cache(threshold, self._given(args, kwargs), results)
            if number == self._hooks.block_count - 1:
                results = context.state.first_block.after_last(results)
        link, tensors = context.stage_link, [each for each in results if isinstance(each, Tensor)]
        # Both ends act between the same two checkpoints, so that a cancel leaves nothing half sent.
        if link and number == own[-1] and not link.stage.is_last:
            link.send_activations(tensors)
        elif link and number == own[0] - 1:
            arrived = iter(link.receive_activations(tensors))
            results = [None if each is None else next(arrived) for each in results]
        return tuple(results) if len(results) > 1 else results[0]

    __call__ = forward

    def _compute(self, *args: Any, **kwargs: Any) -> Any:
        context = self._hooks.context
        if context.uses_cached_blocks:
            return None
        if self.name in context.skipped:
            rest = getattr(self.block, "without_own_layers", None)
            return rest and rest(*args, **kwargs)
        return context.run_block(self.block, args, kwargs)

    def _given(self, args: Any, kwargs: Any) -> Carried:
        given = self._bind(*args, **kwargs).arguments
        return [given[name] for name in self._hooks.family.carried]

    def _output_stream(self) -> tuple[int, tuple[str, ...]]:
        """Which of the block's results has the output's tokens, and all the streams in that result."""
        carried = enumerate(self._hooks.family.carried.values())
        return next((at, streams) for at, streams in carried if self._hooks.context.stream in streams)

    def _with_residual(self, results: Any, residual: Tensor) -> Carried:
        at = self._output_stream()[0]
        if residual.shape[-1] != results[at].shape[-1]:
            raise InputError(
                f"This ControlNet's output is {residual.shape[-1]} wide, and the model is {results[at].shape[-1]}. "
                "Use a ControlNet made for this model."
            )
        return [*results[:at], results[at] + residual.to(results[at].dtype), *results[at + 1 :]]

    def _may_use_cache(self, threshold: float, before: Any, after: Any) -> bool:
        (at, streams), context = self._output_stream(), self._hooks.context
        added = context.layout.without_placeholders(after[at] - before[at], streams)
        # Every worker adds the same numbers in the same order, so all come to the same decision.
        gather = context.layout.groups.job_and_tensor.all_gather
        return context.state.first_block.may_skip(added, after, threshold, lambda sums: gather(sums).sum(0))
