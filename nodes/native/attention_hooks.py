"""Sending every attention in a worker to the `SplitModel`: ComfyUI's functions, and packs' overrides."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.ldm.modules.attention as stock
import comfy.ops
from torch import Tensor

from ...dist_backend.planning.config import LOSSY_KERNELS
from ...dist_backend.sharded_tensor.attention import Method, is_usual_scale
from ...dist_backend.sharded_tensor.dispatcher import DISPATCHER, Role, ShardingError, one_step, refuse_recording
from ...dist_backend.sharded_tensor.rules import whole
from ...dist_backend.sharded_tensor.tensor import ShardedTensor, sharding_of
from ...dist_backend.worker.split_model import SplitModel
from .attention_speed import QuantisedAttention
from .known_patches import chosen_kernel

# ComfyUI's functions that round nothing, so that our choice of kernel can stand in for them.
_EXACT = tuple(
    f"attention_{name}" for name in ("basic", "sub_quad", "split", "xformers", "pytorch", "flash", "chunked")
)
# Those that round to fewer bits. They keep no state, and take each head by itself.
_QUANTISING = "attention_sage", "attention3_sage", "attention_comfy_kitchen_int8"


class _Kind(NamedTuple):
    is_exact: bool = False
    quantises: bool = False


class AttentionHooks:
    """There is one in a process. It leaves attention on plain tensors to the code that was called."""

    def __init__(self) -> None:
        # The one that is running.
        self.model: SplitModel
        # The overrides that were found to call a kernel of their own, by `id` and whether the keys are sharded.
        self._own_kernels: set[tuple[int, bool]] = set()
        # This run's quantising self-attention, if it had one.
        self.quantised: QuantisedAttention | None = None
        for name, wrapper in vars(stock).items():
            if name.startswith("attention") and hasattr(wrapper, "__wrapped__"):
                # The models have imported the wrapper under many names, so it is the function inside that is replaced.
                cell = next(each for each in wrapper.__closure__ if each.cell_contents is wrapper.__wrapped__)
                kind = _Kind(name in _EXACT, name in _QUANTISING)
                inner = functools.partial(self._comfy_attention, wrapper.__wrapped__, kind)
                cell.cell_contents = wrapper.__wrapped__ = functools.wraps(wrapper.__wrapped__)(inner)
                wrapper.container_function = None

    def begin_call(self, model: SplitModel) -> None:
        self.model, model.torch_attention = model, _stocks_torch_attention

    def end_run(self) -> None:
        self._own_kernels.clear()
        self.quantised = None
        vars(self).pop("model", None)

    def around_override(self, override: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return functools.partial(self._overridden, override)

    def _overridden(self, override: Callable[..., Tensor], function: Any, *args: Any, **kwargs: Any) -> Tensor:
        """An override is given sharded tensors, which is exact whatever it does. A kernel cannot read those."""
        count, keys = DISPATCHER.on_gather, sharding_of(args[1] if args[1:] else kwargs["k"])
        # A sparse attention leaves the prompt's few keys to the usual function.
        case = id(override), bool(keys)

        def refuse_kernels(name: str, size: int) -> None:
            if "::" in name and not name.startswith("aten::"):
                raise ShardingError(f"{name} is a kernel with no rule")
            count(name, size)

        if case not in self._own_kernels:
            DISPATCHER.on_gather = refuse_kernels
            try:
                return override(function, *args, **kwargs)
            except RuntimeError as error:
                # A sharded tensor has no address to give a kernel. Any other such error will come again below.
                if not isinstance(error, ShardingError) and type(error) is not RuntimeError:
                    raise
                self._own_kernels.add(case)
                if DISPATCHER.recorder:
                    DISPATCHER.recorder.refuse("has shown its attention's kernel", is_lasting=False)
            finally:
                DISPATCHER.on_gather = count
        kind = _Kind(quantises=chosen_kernel(override) in LOSSY_KERNELS)
        return self._comfy_attention(functools.partial(override, function), kind, *args, **kwargs)

    def _comfy_attention(
        self,
        function: Callable[..., Tensor],
        kind: _Kind,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: Any = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **options: Any,
    ) -> Tensor:
        options["attn_precision"] = attn_precision
        if DISPATCHER.recorder and any(isinstance(each, Tensor) for each in options.values()):
            refuse_recording("gives its attention further tensors")
        if ShardedTensor not in (type(q), type(k), type(v)):
            options |= {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
            plain = functools.partial(_with_mask, function, heads, options)
            return one_step(Role.KERNEL, plain, q, k, v, mask if mask is None else whole(mask))
        if not skip_reshape:
            # Keys and values come in any shape that has their elements in the right order.
            batch, dim = len(q), q.shape[-1] // heads
            counts = (each.shape[-1] // dim if options.get("enable_gqa") else heads for each in (q, k, v))
            q, k, v = (
                each.reshape(batch, -1, count, dim).transpose(1, 2)
                for each, count in zip((q, k, v), counts, strict=True)
            )
        if mask is not None and mask.ndim < 4:
            mask = mask[None, None] if mask.ndim == 2 else mask[:, None]

        def local(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            return function(q, k, v, q.shape[1], mask=mask, skip_reshape=True, skip_output_reshape=True, **options)

        is_upcast = stock.get_attn_precision(attn_precision, q.dtype) not in (None, q.dtype)
        is_plain = kind.is_exact and not is_upcast and is_usual_scale(options.get("scale"), q.shape[3])
        is_cross = q.shape[2] != k.shape[2]
        if kind.quantises and not is_cross and mask is None:
            self.quantised = QuantisedAttention(function, q.dtype, q.shape[3])
        method = Method(local, is_plain, kind.is_exact or (kind.quantises and is_cross), is_stateless=kind.quantises)
        out = self.model.attend(q, k, v, mask, method)
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


attention_hooks = functools.cache(AttentionHooks)


def _stocks_torch_attention(*args: Any, **kwargs: Any) -> Tensor:
    # It is looked up each time, since a pack may replace it.
    return comfy.ops.scaled_dot_product_attention(*args, **kwargs)


def _with_mask(function: Any, heads: int, options: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    return function(q, k, v, heads, mask=mask, **options)
