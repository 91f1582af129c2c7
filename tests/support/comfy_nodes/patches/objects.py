"""Object patches, which ComfyUI sets on the modules when it loads the model."""

import copy
import types

import comfy.ldm.wan.model
import torch

from .common import noise, patch_node


@patch_node()
def TestBlockForward(model, transformer):
    def forward(self, x, *args, **kwargs):
        return x + 0.5 * (type(self).forward(self, x, *args, **kwargs) - x)

    for index, block in enumerate(transformer.blocks):
        model.add_object_patch(f"diffusion_model.blocks.{index}.forward", types.MethodType(forward, block))


@patch_node()
def TestAttentionForward(model, transformer):
    """It calls torch's attention itself, and leaves its setting on the module at each call."""

    def forward(self, x, freqs, transformer_options):
        self.temperature = 0.05
        layers = (self.norm_q(self.q(x)), self.norm_k(self.k(x)), self.v(x))
        q, k, v = (each.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for each in layers)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=self.temperature)
        return self.o(out.transpose(1, 2).flatten(2))

    attention = transformer.blocks[0].self_attn
    model.add_object_patch("diffusion_model.blocks.0.self_attn.forward", types.MethodType(forward, attention))


@patch_node()
def TestFeedForwardInParts(model, transformer):
    """It overwrites its input part by part. The parts differ, so it is more than a way to save memory."""

    def forward(self, x):
        for gain, part in zip((0.5, 1.0, 1.5), x.chunk(3, dim=1), strict=True):
            part[:] = type(self).forward(self, part) * gain
        return x

    for index, block in enumerate(transformer.blocks):
        model.add_object_patch(f"diffusion_model.blocks.{index}.ffn.forward", types.MethodType(forward, block.ffn))


def blocks_backwards(self, x, t, context, freqs=None, transformer_options=None, **others):
    patches = self.patch_embedding(x)
    time = self.time_embedding(comfy.ldm.wan.model.sinusoidal_embedding_1d(self.freq_dim, t).to(x))[:, None]
    shared = self.time_projection(time).unflatten(2, (6, -1)), freqs, self.text_embedding(context)
    tokens = patches.flatten(2).mT
    for block in reversed(self.blocks):
        tokens = block(tokens, *shared, transformer_options=transformer_options)
    return self.unpatchify(self.head(tokens, time), patches.shape[2:])


@patch_node()
def TestModelForward(model, transformer):
    model.add_object_patch("diffusion_model.forward_orig", types.MethodType(blocks_backwards, transformer))


class DampedBlock(comfy.ldm.wan.model.WanAttentionBlock):
    def forward(self, x, *args, **kwargs):
        return x.lerp(super().forward(x, *args, **kwargs), self.damping)


@patch_node()
def TestClassAsObjectPatch(model, transformer):
    model.add_object_patch("diffusion_model.blocks.1.damping", 0.4)
    model.add_object_patch("diffusion_model.blocks.1.__class__", DampedBlock)


class Gated(torch.nn.Module):
    def __init__(self, inner, width):
        super().__init__()
        self.inner, self.gate = inner, torch.nn.Parameter(noise(1, width))

    def forward(self, x):
        return self.inner(x) * self.gate.to(x)


@patch_node()
def TestModuleAsObjectPatch(model, transformer):
    model.add_object_patch("diffusion_model.blocks.0.ffn", Gated(transformer.blocks[0].ffn, transformer.dim))


@patch_node()
def TestCopyOfModel(model, transformer):
    other = copy.deepcopy(transformer)
    other.head.head.bias.data += 0.5
    model.add_object_patch("diffusion_model", other)


@patch_node()
def TestIdleForward(model, transformer):
    """For any model. It changes no value."""
    name, layer = next(each for each in transformer.named_modules() if hasattr(each[1], "in_features"))
    model.add_object_patch(f"diffusion_model.{name}.forward", lambda x: type(layer).forward(layer, x))
