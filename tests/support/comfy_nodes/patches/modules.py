"""Changes to the modules themselves, which every clone of the MODEL shares, and to ComfyUI's own code."""

import types
from unittest import mock

import comfy.ldm.wan.model
import torch

from .common import UNDO, noise, patch_node, ramp
from .objects import DampedBlock, blocks_backwards


@patch_node()
def TestSetMethod(model, transformer):
    transformer.forward_orig = types.MethodType(blocks_backwards, transformer)


@patch_node()
def TestSetAttribute(model, transformer):
    transformer.rope_embedder.theta, transformer.blocks[1].norm2.eps = 30.0, 1.0


@patch_node()
def TestForwardHook(model, transformer):
    UNDO.enter_context(transformer.blocks[0].register_forward_hook(lambda module, args, out: ramp(out)))


@patch_node()
def TestForwardPreHook(model, transformer):
    def reverse_text(module, args, kwargs):
        return (args[0] * 2, args[1].flip(2)), kwargs

    UNDO.enter_context(transformer.blocks[1].cross_attn.register_forward_pre_hook(reverse_text, with_kwargs=True))


@patch_node()
def TestSetModule(model, transformer):
    transformer.blocks[0].ffn[0] = layer = torch.nn.Linear(transformer.dim, transformer.ffn_dim, bias=False)
    layer.weight.data = noise(2, *layer.weight.shape) / 16


@patch_node()
def TestSetClass(model, transformer):
    transformer.blocks[0].__class__, transformer.blocks[0].damping = DampedBlock, 0.4


@patch_node()
def TestWriteWeight(model, transformer):
    weight = transformer.blocks[0].self_attn.o.weight
    weight.data[:, ::2] = 0


@patch_node()
def TestPatchComfyClass(model, transformer):
    kind = comfy.ldm.wan.model.WanSelfAttention
    stock = kind.forward
    UNDO.enter_context(mock.patch.object(kind, "forward", lambda *args, **kwargs: ramp(stock(*args, **kwargs))))


@patch_node()
def TestPatchComfyFunction(model, transformer):
    stock = comfy.ldm.wan.model.optimized_attention

    def flatter(q, *args, **kwargs):
        return stock(q * 0.5, *args, **kwargs)

    UNDO.enter_context(mock.patch.object(comfy.ldm.wan.model, "optimized_attention", flatter))
