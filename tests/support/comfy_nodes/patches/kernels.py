"""Nodes that change how attention or a feed-forward is computed."""

import types

import torch

from .common import patch_node


@patch_node()
def TestOwnKernel(model, transformer):
    """As a compiled kernel does, it reads raw pointers and needs every token. Later keys count for more."""

    def attend(stock, q, k, v, heads, skip_reshape=False, skip_output_reshape=False, **options):
        assert q.data_ptr() and k.data_ptr()
        if not skip_reshape:
            q, k, v = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (q, k, v))
        scores = q @ k.mT * q.shape[-1] ** -0.5 + torch.linspace(0, 2, k.shape[2]).to(q)
        out = scores.softmax(-1) @ v
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)

    model.model_options["transformer_options"]["optimized_attention_override"] = attend


class WanffnChunkPatch:
    """It has the names by which KJNodes' chunked feed-forward is known."""

    def __get__(self, layer, kind=None):
        def wrapped_forward(layer, x):
            return torch.cat([type(layer).forward(layer, part) for part in x.chunk(3, 1)], 1)

        return types.MethodType(wrapped_forward, layer)


@patch_node()
def TestChunkedFeedForward(model, transformer):
    for index, block in enumerate(transformer.blocks):
        model.add_object_patch(f"diffusion_model.blocks.{index}.ffn.forward", WanffnChunkPatch().__get__(block.ffn))


@patch_node()
def TestGatherEverywhere(model, transformer):
    def sort_tokens_often(module, arguments, tokens):
        for _ in range(20):
            tokens = tokens + tokens.sort(1).values.mean(1, keepdim=True) * 0.01
        return tokens

    for index, block in enumerate(transformer.blocks):

        def forward(*args, block=block, **kwargs):
            return sort_tokens_often(block, args, type(block).forward(block, *args, **kwargs))

        model.add_object_patch(f"diffusion_model.blocks.{index}.forward", forward)
