"""A host's own model, split among the workers: its tensors become sharded as they enter a block or a linear layer."""

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..accel import recorded_blocks
from ..accel.recorded_blocks import RecordedBlocks
from ..parallel.group import Transfer
from ..protocol.messages import CallEngine
from ..sharded_tensor.attention import Method, is_usual_scale
from ..sharded_tensor.blocks import blocks_in, input_widths, is_linear, list_of, main_lists, staged_blocks
from ..sharded_tensor.chunks import ChunkGroup
from ..sharded_tensor.dispatcher import DISPATCHER, Role, one_step
from ..sharded_tensor.features import TensorParallel
from ..sharded_tensor.rules import aten, whole
from ..sharded_tensor.tensor import ShardedTensor
from ..sharded_tensor.tokens import is_long, on_own_tokens, token_count
from ..weights.store.layer_store import LayerStore
from .cut_layers import CutLayers
from .engine_context import EngineContext
from .forward import Forward, RunState
from .progress import Stop
from .stages import StagedPass, StagesError

# It goes round a module's own hooks and forward.
HOOK = "_compiled_call_impl"
_MINOR_STREAM = 4


class Host(recorded_blocks.Host, Protocol):
    def is_by_token(self, layer: nn.Module) -> bool:
        """Whether this linear layer is known to treat each token by itself."""

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether another holder of this tensor needs it to stay plain."""


class Weights(Protocol):
    store: LayerStore
    cuts: CutLayers


class SplitModel:
    # Set during a call.
    forward: Forward

    def __init__(self, host: Host, device: torch.device) -> None:
        self._host, self._device = host, device
        # A host may have its own way of calling torch's attention.
        self.torch_attention: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
        self.recorded, self._tensor_parallel = RecordedBlocks(host, device), TensorParallel()
        self._hooked: list[nn.Module] = []
        self._blocks, self._main, self._parts = dict[str, nn.Module](), set[str](), set[int]()
        # A hash of what the last call computed, in which a job's workers must agree.
        self.history = 0
        self._run = RunState()

    def attach(self, model: nn.Module) -> bool:
        """Returns whether anything had to change."""
        if (modules := list(model.modules())) == self._hooked:
            return False
        for module in self._hooked:
            vars(module).pop(HOOK, None)
        blocks = dict(blocks_in(model))
        inside = {layer: name for name, block in blocks.items() for layer in block.modules()}
        for module in filter(is_linear, modules):
            vars(module)[HOOK] = functools.partial(self._linear, module, inside.get(module))
        for name, block in blocks.items():
            vars(block)[HOOK] = functools.partial(self._block, name, block, input_widths(block))
        self._names = {
            layer: (list_of(name), path) for name, block in blocks.items() for path, layer in block.named_modules()
        }
        self._hooked, self._blocks, self._main = modules, blocks, main_lists(blocks)
        self._parts = {id(part) for each in modules for part in (each, each._modules)}
        self.recorded.forget()
        return True

    def is_part(self, value: object) -> bool:
        """Whether a change to this object may call for `attach` again."""
        return id(value) in self._parts

    def end_run(self) -> None:
        # So that each run shards and cuts its first layers alike, and rounds alike.
        self._run, self._tensor_parallel = RunState(), TensorParallel()
        vars(self).pop("forward", None)
        self.recorded.end_run()
        DISPATCHER.runners.clear()
        DISPATCHER.handlers.clear()
        DISPATCHER.tape = None

    def call(
        self,
        context: EngineContext,
        message: CallEngine,
        weights: Weights,
        batch: int,
        has_foreign_code: bool,
        compute: Callable[[bool], Any],
    ) -> Any:
        """The whole result of `compute`, which calls the model. It is told whether it will be called again."""
        self._store, self._cuts = weights.store, weights.cuts
        DISPATCHER.handlers[aten.scaled_dot_product_attention.default] = self._on_torch_attention
        DISPATCHER.history, sent, gathered = 0, list[Transfer](), dict[Any, Tensor]()
        try:
            for chunk in range(message.chunks):
                own = context.for_chunk(chunk, message.chunks)
                self.forward = forward = Forward(own, message, self._run, batch, self._main, len(self._blocks))
                forward.choose_recording(self.recorded, self._store, has_foreign_code, is_new_call=not chunk)
                if context.stage:
                    numbers = (number for number, count in enumerate(context.stage_blocks) for _ in range(count))
                    stage_of = dict(zip(staged_blocks(self._blocks), numbers, strict=True))
                    forward.staged = StagedPass(context.stage, stage_of, self._device, sent)
                for group in (own.rows.group, own.sequence.group):
                    if isinstance(group, ChunkGroup):
                        group.begin_pass(gathered, forward.on_exchange_between_chunks)
                result = self._pass(functools.partial(compute, chunk + 1 < message.chunks))
        except (Stop, StagesError):
            # Every stage has stopped at the same point, and so receives all that was sent before it.
            _wait(sent)
            raise
        _wait(sent)
        if forward.staged and forward.staged.has_left_tensors(result):
            raise StagesError("the model or a patch keeps a block's result from one call to the next")
        return result

    def _pass(self, compute: Callable[[], Any]) -> Any:
        self._store.begin_call()
        DISPATCHER.on_gather = self.forward.trace.gather
        result = self.forward.staged.run(compute) if self.forward.staged else compute()
        self._store.reset()
        DISPATCHER.on_gather, self.history = lambda name, size: None, DISPATCHER.history
        return tree_map_only(ShardedTensor, whole, result)

    def by_rows(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call's arguments. If the model is shared out by rows, its pictures are."""

        def sharded(value: Any) -> Any:
            return self.forward.shard_rows(value) if type(value) is Tensor and value.ndim > 3 else value

        return list(map(sharded, args)), {name: sharded(each) for name, each in kwargs.items()}

    def call_other(self, model: nn.Module, kwargs: dict[str, Any]) -> Any:
        """Call a model whose results this one takes, such as a ControlNet, on the same shares of the rows or tokens."""
        hooks = {each: functools.partial(self._linear, each, None) for each in filter(is_linear, model.modules())}
        for name, block in blocks_in(model):
            hooks[block] = functools.partial(self._other_block, name, block, input_widths(block))
        try:
            for module, hook in hooks.items():
                vars(module)[HOOK] = hook
            return model(**self.by_rows((), kwargs)[1])
        finally:
            for module in hooks:
                vars(module).pop(HOOK, None)

    def _other_block(self, name: str, block: nn.Module, widths: Collection[int], /, *args: Any, **kwargs: Any) -> Any:
        def sharded(value: Any) -> Any:
            is_hidden = type(value) is Tensor and value.ndim == 3 and value.shape[-1] in widths and is_long(value)
            return self.forward.shard(value, as_copy=True) if is_hidden else value

        self.forward.checkpoint(f"in a ControlNet's block {name}")
        return block._call_impl(*map(sharded, args), **{key: sharded(each) for key, each in kwargs.items()})

    def _on_torch_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attention = self.torch_attention

        def local(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            return attention(q, k, v, mask, dropout_p, is_causal, **options)

        if dropout_p or not q.ndim == k.ndim == v.ndim == 4:
            return local(whole(q), whole(k), whole(v), attn_mask if attn_mask is None else whole(attn_mask))
        mask = attn_mask if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
        is_plain = not is_causal and is_usual_scale(options.get("scale"), q.shape[3])
        return self.attend(q, k, v, mask, Method(local, is_plain, not is_causal))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, method: Method) -> Tensor:
        """`q`, `k` and `v` are `[batch, heads, tokens, dim]`."""
        if not self._tensor_parallel.heads and self.forward.is_in_main_list:
            self._tensor_parallel.heads = q.shape[1], q.shape[3]
        return self.forward.attend(q, k, v, mask, method)

    def _block(self, name: str, block: nn.Module, widths: Collection[int], /, *args: Any, **kwargs: Any) -> Any:
        if not (staged := self.forward.staged):
            return self._run_block(name, block, widths, args, kwargs)
        with staged.unwatched():
            return self._run_block(name, block, widths, args, kwargs)

    def _run_block(
        self, name: str, block: nn.Module, widths: Collection[int], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        forward, run = self.forward, self._run
        if DISPATCHER.recorder:
            DISPATCHER.recorder.refuse("calls another block")
        given = (*args, *kwargs.values())
        tensors = [each for value in given for each in (value if type(value) in (list, tuple) else [value])]
        tensors = [each for each in tensors if isinstance(each, Tensor) and each.is_floating_point() and each.ndim > 1]
        # A rope table may be long where the hidden state is not.
        hidden = next((each for each in tensors if each.shape[-1] in widths and is_long(each)), None)
        forward.enter(name, hidden)
        is_own = not forward.staged or forward.staged.enter(name)
        if is_own and forward.fetches(name):
            self._store.enter(name)
        written = run.written.setdefault(type(block), set())
        if hidden is not None:
            run.most_tokens = max(run.most_tokens, tokens := token_count(hidden))
            # A text refiner's few tokens are not worth an exchange. The first call cannot know that they are few.
            forward.tokens = max(tokens, run.most_tokens // _MINOR_STREAM)
        for at, tensor in enumerate(tensors):
            is_wanted = at in written or (token_count(tensor) >= forward.tokens and tensor is hidden)
            if is_wanted and self._can_swap(tensor) and (sharded := forward.shard(tensor, as_copy=True)) is not tensor:
                # The caller's own tensor becomes the sharded one, so it sees what the block writes in place.
                if forward.staged:
                    forward.staged.note_copy(tensor, sharded)
                torch.utils.swap_tensors(tensor, sharded)
                del sharded
        DISPATCHER.on_write_to_whole = lambda target: written.update(
            at for at, each in enumerate(tensors) if each is target
        )
        compute = functools.partial(self._compute, name, block, args, kwargs, is_own)
        try:
            forward.is_in_block = True
            if forward.skipped and hidden is not None:
                return forward.skipped.run(name, _hidden_states(tensors, hidden, widths), compute)
            return compute()
        finally:
            forward.is_in_block, DISPATCHER.on_write_to_whole = False, _ignore
            forward.trace.count_gathers()

    def _compute(self, name: str, block: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], is_own: bool) -> Any:
        forward, sharding = (
            self.forward,
            (self.forward.tokens, self._tensor_parallel.heads, self.forward.projections.version),
        )
        with torch.profiler.record_function(f"block {name}") if forward.is_profiled else nullcontext():
            if forward.staged and forward.staged.has_begun:
                run = functools.partial(self.recorded.run, block, sharding, args, kwargs, is_own)
                return forward.staged.block(run, self.recorded.refusals)
            if forward.is_recorded and not DISPATCHER.recorder:
                return self.recorded.run(block, (*sharding, bool(forward.staged)), args, kwargs)
            return block._call_impl(*args, **kwargs)

    def _can_swap(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or self._host.is_shared(tensor) or tensor._use_count() > 1:  # type: ignore[attr-defined]
            return False
        # The tensor and the storage's Python object are two users. A third is a view, which would be left behind.
        return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2 and 0 not in tensor.stride()

    def _linear(self, layer: Any, block: str | None, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(x := args[0], Tensor):
            return layer._call_impl(*args, **kwargs)
        if staged := self.forward.staged:
            return staged.layer(functools.partial(self._run_linear, layer, block, x), x)
        return self._run_linear(layer, block, x)

    def _run_linear(self, layer: Any, block: str | None, x: Tensor) -> Tensor:
        x = self._enter_linear(layer, block, x)
        if not self._host.is_by_token(layer):
            return layer._call_impl(x)
        by_token = functools.partial(self._on_own_tokens, _call)
        if not block or self.forward.features:
            return by_token(layer, x)
        return self.forward.projections.linear(self._names[layer], _call, layer, x, by_token)

    def fused_linear(self, function: Callable[..., Tensor], layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """For a host's function that may hand a layer's weights to a kernel, and never call the layer."""
        hook = vars(layer).get(HOOK)
        is_cut_as_usual = self.forward.features and one_step(Role.LOOKUP, self._cuts.is_plain, layer)
        if hook is None or not self._host.is_by_token(layer) or is_cut_as_usual:
            return function(layer, x, *args, **kwargs)
        x, given = self._enter_linear(layer, hook.args[1], x), (*args, *kwargs.values())
        if any(isinstance(each, Tensor) for each in given):
            call = functools.partial(_call_fused, function, list(kwargs))
            return on_own_tokens(lambda x, *given: one_step(Role.LAYER, call, layer, _whole(x), *given), x, *given)
        return self._on_own_tokens(functools.partial(_call_fused, function, list(kwargs), given=given), layer, x, True)

    def _on_own_tokens(self, call: Callable[..., Tensor], layer: Any, x: Tensor, is_fused: bool = False) -> Tensor:
        if not (features := self.forward.features):
            return on_own_tokens(functools.partial(one_step, Role.LAYER, call, layer), x)
        # A modulation's few rows would otherwise shard the hidden state that they scale.
        stays = is_long(x) and not is_fused
        run = functools.partial(self._tensor_parallel.linear, features, self._cuts, call, layer, stays)
        return on_own_tokens(run, x)

    def _enter_linear(self, layer: Any, block: str | None, x: Tensor) -> Tensor:
        forward, tokens = self.forward, token_count(x)
        if block and not forward.is_in_block:
            # The model, or a patch, runs the block by another method than calling it.
            forward.tokens = max(forward.tokens, tokens)
            if block != forward.block:
                forward.enter(block, x)
                self._store.enter(block)
            forward.trace.count_gathers()
        if block and type(x) is Tensor and tokens >= forward.tokens and is_long(x):
            x = forward.shard(x, as_copy=False)
        x = forward.projections.by_token(x)
        forward.trace.linear(x, layer.in_features, layer.out_features)
        return x


def _wait(transfers: Sequence[Transfer]) -> None:
    for each in transfers:
        each.wait()


def _call(layer: nn.Module, x: Tensor) -> Tensor:
    # It writes to no weight, so a guard on those need not slow it down.
    with torch._C.DisableTorchFunctionSubclass() if type(x) is Tensor else nullcontext():
        return layer._call_impl(x)


def _call_fused(
    function: Callable[..., Tensor], names: Sequence[str], layer: nn.Module, x: Tensor, *tensors: Any, given: Any = ()
) -> Tensor:
    """The last of the further arguments have these `names`."""
    given, hook, vars(layer)[HOOK] = tensors or given, vars(layer)[HOOK], None
    count = len(given) - len(names)
    try:
        # Without its hook, since the layer must not shard this worker's own tokens again.
        return function(layer, x, *given[:count], **dict(zip(names, given[count:], strict=True)))
    finally:
        vars(layer)[HOOK] = hook


def _whole(x: Tensor) -> Tensor:
    return x.gathered("a linear layer") if type(x) is ShardedTensor else x


def _hidden_states(tensors: Sequence[Tensor], first: Tensor, widths: Collection[int]) -> list[Tensor]:
    """Those of a block's arguments that it may pass on to the next."""
    return [each for each in tensors if each.ndim == first.ndim and each.shape[-1] in widths]


def _ignore(tensor: Tensor) -> None:
    pass
