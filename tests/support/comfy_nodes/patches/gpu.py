"""Patches that only a GPU has, and MODELs as other loaders leave them."""

from unittest import mock

import comfy.ops
import comfy_kitchen
import torch

from .common import UNDO, noise, patch_node, replace_block


@patch_node()
def TestNamesItsGpu(model, transformer):
    shift, name = noise(0, transformer.dim), str(model.load_device)

    def change(tokens):
        ways = shift.to(name), shift.to("cuda:0"), shift.cuda(0), shift.to(torch.device("cuda", 0))
        return tokens + sum(ways) * torch.ones(len(shift), device="cuda:0") / 4

    replace_block(model, 0, change)


@patch_node()
def TestForgetLoader(model, transformer):
    model.cached_patcher_init = None


@patch_node(gigabytes="FLOAT")
def TestActivationEstimate(model, transformer, gigabytes):
    """Has ComfyUI expect that much for each row of a batch."""
    owner = model.model

    def memory_required(shape, cond_shapes=None):
        return shape[0] * gigabytes * 2**30 * bool(owner.memory_usage_factor)

    UNDO.enter_context(mock.patch.object(owner, "memory_required", memory_required))


def after_each_feed_forward(model, transformer, change):
    for index, block in enumerate(transformer.blocks):

        def forward(x, layer=block.ffn):
            return change(type(layer).forward(layer, x))

        model.add_object_patch(f"diffusion_model.blocks.{index}.ffn.forward", forward)


@patch_node(back="INT", in_place="BOOLEAN")
def TestTritonKernel(model, transformer, back, in_place):
    from .triton_kernels import shift_and_scale

    after_each_feed_forward(model, transformer, lambda tokens: shift_and_scale(tokens, back, in_place))


@patch_node()
def TestCallsKitchen(model, transformer):
    """This function of comfy-kitchen's is no torch operation."""

    def normalised(tokens):
        # Its rounded values would tip one way or the other with the workers' shares.
        _, scales = comfy_kitchen.quantize_int8_rowwise(tokens.flatten(0, 1))
        return tokens / (127 * scales).view(*tokens.shape[:2], 1)

    after_each_feed_forward(model, transformer, normalised)


@patch_node()
def TestFusedResidual(model, transformer):
    """As on later versions of ComfyUI, the fused layer adds a residual, and reads raw memory in any format."""
    UNDO.close()
    stock, gate = comfy.ops.linear_input_act, noise(0, 1, 1, transformer.dim)

    def linear_input_act(linear, x, input_act, residual=None, residual_scale=None):
        assert x.data_ptr() and residual.data_ptr()
        return torch.addcmul(residual, stock(linear, x, input_act), residual_scale)

    def forward(self, x):
        return comfy.ops.linear_input_act(self[2], self[0](x), "gelu_tanh", residual=x, residual_scale=gate.to(x))

    UNDO.enter_context(mock.patch.object(comfy.ops, "linear_input_act", linear_input_act))
    UNDO.enter_context(mock.patch.object(type(transformer.blocks[0].ffn), "forward", forward))
