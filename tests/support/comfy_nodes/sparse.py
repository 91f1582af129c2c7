"""Patches that reach comfy-kitchen's sparse kernels in the two ways that ComfyUI's `BlockSparseAttention` does."""

import functools

import comfy.model_management as management
import comfy_kitchen
import torch

from .registry import node, put


@node({"model": "MODEL"}, ("MODEL",))
def TestSparseOverride(model):
    def override(usual, q, k, v, heads, skip_reshape=False, skip_output_reshape=False, **others):
        if q.shape != k.shape:
            return usual(q, k, v, heads, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape, **others)
        by_head = (each.transpose(1, 2) if skip_reshape else each.unflatten(2, (heads, -1)) for each in (q, k, v))
        out = comfy_kitchen.sol_attn(*by_head)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return (model,)


@node({"model": "MODEL", "is_tiled": "BOOLEAN"}, ("MODEL",))
def TestSparseProducer(model, is_tiled):
    """For MiniMax H3. Each step uses the statistics of the one before. Tiles are in another order, and gated."""
    model, kept = model.clone(), {}

    def forward(at, attention, x, rope_freqs=None, transformer_options=None):
        key, gate = (at, *transformer_options["uuids"]), {}
        weights = [management.cast_to(each.weight, device=x.device) for each in (attention.q_norm, attention.k_norm)]
        order = torch.arange(len(x), device=x.device).flip(0).roll(5)
        if is_tiled:
            gate["coarse_gate"] = x.new_empty(len(x), attention.heads * attention.head_dim)

        def chunks():
            for start in range(0, len(x), 16):
                projected = attention.qkv_proj(x[order[start : start + 16]] if is_tiled else x[start : start + 16])
                for each in gate.values():
                    each[start : start + 16] = projected[:, : each.shape[1]] / 4
                yield projected

        before = dict(zip(("kmean", "vscale"), kept.get(key, ()), strict=False))
        given = before | {name: each.view(1, len(x), attention.heads, -1) for name, each in gate.items()}
        out, *now = comfy_kitchen.sol_attn_chunked(chunks, len(x), attention.heads, rope_freqs, weights, **given)
        for old, new in zip(kept.setdefault(key, list(map(torch.empty_like, now))), now, strict=True):
            old.copy_(new)
        out = out.view(len(x), -1)
        return attention.out_proj(out[order.argsort()] if is_tiled else out)

    for at, block in enumerate(model.model.diffusion_model.blocks):
        model.add_object_patch(f"diffusion_model.blocks.{at}.attn.forward", functools.partial(forward, at, block.attn))
    return (model,)


@node({"model": "MODEL", "latent": "LATENT", "name": "STRING"}, is_output=True)
def TestAttentionTime(model, latent, name):
    return put(name, model.router.client.trace.shape.attention_time)
