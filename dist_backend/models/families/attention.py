"""Attention as every family computes it. Tensors are `[batch, tokens, heads, dim]`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux import FluxPosEmbed
from torch import Tensor, nn

from ...attention.intercept import Intercept
from .record import Project

# A bias takes this many more columns of each head. Fused kernels want a multiple of 8.
_BIAS_COLUMNS = 8
# The score of a key that must not be seen. Still finite in fp16.
UNSEEN = -1e4


class Processor:
    """Computes one of diffusers' attention modules from the arguments that the module is called with.

    A worker calls it directly, because the module's own `forward` inspects the processor's signature at every call.
    """

    __call__: Callable[..., Any]


class Rotations(nn.Module):
    """The cosines and sines of diffusers' `tables`, as the 2x2 matrices that comfy-kitchen's rope kernels take."""

    def __init__(self, tables: nn.Module, by_pair: Callable[[Tensor], Tensor]) -> None:
        """`by_pair` lays one table out as `[batch, tokens, heads, pairs]`."""
        super().__init__()
        self.tables, self._by_pair = tables, by_pair

    def forward(self, positions: Tensor) -> Tensor:
        cos, sin = map(self._by_pair, self.tables(positions))
        return torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))


def axial_rope(theta: int, *axes: int) -> Rotations:
    """Rope for positions `[tokens, axes]`. Each of `axes` says how many of a head's columns that axis rotates."""
    return Rotations(FluxPosEmbed(theta, list(axes)), lambda table: table[None, :, None, ::2])


def by_head(attn: Any, tokens: Tensor) -> Tensor:
    return torch.unflatten(tokens, 2, (attn.heads, -1))


def ready(attn: Any, role: str, tensor: Tensor) -> Tensor:
    """Announce the next attention's keys ("k") or values ("v"), so that a worker can start sending them early."""
    if hasattr(attn, "on_ready"):
        attn.on_ready(role, tensor)
    return tensor


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns `[batch, tokens, width]`. An additive `mask` is only for keys of a stream that is not split."""
    function = F.scaled_dot_product_attention
    if isinstance(function, Intercept):
        # It takes these shapes as they are, which saves eight transposes.
        return function.handler(q, k, v, mask).flatten(2)
    out = function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def key_bias(scores: Tensor) -> Tensor:
    """The bias that adds `[batch, tokens]` to every query's score for each key."""
    return torch.stack([torch.ones_like(scores), scores.clamp(min=UNSEEN)], dim=2)[..., None]


def from_hidden_state(attn: Any, project: Project, tokens: Sequence[Tensor], rope: Tensor | None) -> Tensor | None:
    """The attention's result if the workers exchange its input, and otherwise None.

    They then call `project` on each other's tokens, with `attn`'s layers cut to some heads. So it may read nothing
    about the tokens but its arguments, and `rope` must be the same at every step.
    """
    attend = vars(attn).get("on_hidden_state") if not torch.compiler.is_compiling() else None
    return attend and attend(project, tokens, rope)


def self_attention(
    attn: Any, project: Project, tokens: Sequence[Tensor], rope: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    if bias is None and (out := from_hidden_state(attn, project, tokens, rope)) is not None:
        return out
    return projected_attention(attn, lambda part: project(part, tokens, rope), bias)


def projected_attention(attn: Any, project: Callable[[str], Tensor], bias: Tensor | None = None) -> Tensor:
    """Attention over what `project` makes for "v", "k" and "q".

    `bias` is `[batch, tokens, 2, terms]`. A score gains the product of its query's `[0]` and its key's `[1]`. These
    are appended to the heads as extra columns, so a bias is split with its tokens, and is never tokens x tokens.
    """
    if bias is None:
        v, k = ready(attn, "v", project("v")), ready(attn, "k", project("k"))
        return attention(project("q"), k, v)
    v = ready(attn, "v", F.pad(project("v"), (0, _BIAS_COLUMNS)))
    k = ready(attn, "k", _widened(project("k"), bias[:, :, 1]))
    # The kernel divides the scores by the root of the widened head size, which these factors undo.
    wide = v.shape[-1]
    q = _widened(project("q") * math.sqrt(wide / (wide - _BIAS_COLUMNS)), bias[:, :, 0].float() * math.sqrt(wide))
    return attention(q, k, v).unflatten(2, (-1, wide))[..., :-_BIAS_COLUMNS].flatten(2)


def _widened(heads: Tensor, terms: Tensor) -> Tensor:
    terms = F.pad(terms.clamp(min=torch.finfo(heads.dtype).min), (0, _BIAS_COLUMNS - terms.shape[-1]))
    return torch.cat([heads, terms[:, :, None].to(heads.dtype).expand(*heads.shape[:3], -1)], dim=-1)


class JointAttention(Processor):
    """diffusers' attention over the text, if there is any, and then the image. Its arguments are diffusers' too."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Tensor | None = None,
    ) -> Any:
        """`attention_mask` is a bias for `self_attention`."""
        text = encoder_hidden_states

        def one(layer: str, norm: str, tokens: Tensor) -> Tensor:
            heads, normalise = by_head(attn, getattr(attn, layer)(tokens)), getattr(attn, norm, None) if norm else None
            return heads if normalise is None else normalise(heads)

        def project(part: str, tokens: Sequence[Tensor], rope: Tensor | None) -> Tensor:
            heads = one(f"to_{part}", f"norm_{part}" * (part != "v"), tokens[-1])
            if len(tokens) > 1:
                first = one(f"add_{part}_proj", f"norm_added_{part}" * (part != "v"), tokens[0])
                heads = torch.cat([first, heads], dim=1)
            return heads if part == "v" or rope is None else kitchen.apply_rope1(heads, rope)

        tokens = [hidden_states] if text is None else [text, hidden_states]
        out = self_attention(attn, project, tokens, image_rotary_emb, attention_mask)
        if text is None:
            return out if getattr(attn, "to_out", None) is None else attn.to_out[0](out)
        text, image = out.tensor_split([text.shape[1]], dim=1)
        return attn.to_out[0](image), text if attn.to_add_out is None else attn.to_add_out(text)
