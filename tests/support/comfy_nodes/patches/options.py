"""Patches in the model's options."""

import types

import torch

from .common import noise, patch_node, ramp, replace_block


@patch_node()
def TestBlockClosure(model, transformer):
    shift = noise(0, transformer.dim)
    replace_block(model, 0, lambda tokens: ramp(tokens) + shift.to(tokens))


@patch_node()
def TestBlockWritesInPlace(model, transformer):
    shift = noise(0, transformer.dim)

    def shift_second_frame(arguments, others):
        tokens = others["original_block"](arguments)["img"]
        tokens.unflatten(1, tuple(arguments["transformer_options"]["grid_sizes"]))[:, 1, :, 1::2] += shift.to(tokens)
        return {"img": tokens}

    model.set_model_patch_replace(shift_second_frame, "dit", "double_block", 0)


@patch_node()
def TestBlockDrawsNoise(model, transformer):
    generator = torch.Generator().manual_seed(0)
    replace_block(model, 0, lambda tokens: tokens + 0.3 * torch.randn(tokens.shape, generator=generator).to(tokens))


@patch_node()
def TestAttentionClosures(model, transformer):
    """For Flux. The first weakens the text's values, and the second mixes each output with the mean one."""
    strength = 0.3

    def before(q, k, v, extra_options, **others):
        text = extra_options["img_slice"][0]
        return {"v": torch.cat([v[:, :, :text] * strength, v[:, :, text:]], dim=2)}

    model.set_model_attn1_patch(before)
    model.set_model_attn1_output_patch(lambda out, options: out.lerp(out.mean(1, keepdim=True), strength))


@patch_node()
def TestSparseAttention(model, transformer):
    def nearby_only(stock, q, k, v, heads, mask=None, **options):
        if q.shape[-2] == k.shape[-2]:
            places = torch.arange(q.shape[-2], device=q.device)
            mask = ((places[:, None] - places).abs() > 40).to(q.dtype) * -1e4
        return stock(q, k, v, heads, mask=mask, **options)

    model.model_options["transformer_options"]["optimized_attention_override"] = nearby_only


@patch_node()
def TestAttentionByHead(model, transformer):
    def sharpen_later_heads(stock, q, k, v, heads, **options):
        gains = torch.linspace(0.5, 1.5, heads).to(q)
        gains = gains[:, None, None] if options.get("skip_reshape") else gains.repeat_interleave(q.shape[-1] // heads)
        return stock(q * gains, k, v, heads, **options)

    model.model_options["transformer_options"]["optimized_attention_override"] = sharpen_later_heads


@patch_node()
def TestUnreadOptions(model, transformer):
    """A sampler's notes to itself, which only its own wrapper reads."""

    def wrapper(apply_model, call):
        options = call["c"]["transformer_options"]
        options["last_input"] = call["input"]
        return apply_model(call["input"], call["timestep"], **call["c"]) * options["notes"].gain

    model.model_options["transformer_options"] |= {"notes": types.SimpleNamespace(gain=0.9), "guide": None}
    model.set_model_unet_function_wrapper(wrapper)
