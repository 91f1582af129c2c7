"""Patches that bring weights, or read the model's."""

import types

import comfy.model_patcher
import torch

from .common import UNDO, hook_first_block, noise, patch_node, replace_block

CPU = torch.device("cpu")


class FaceAttention(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key_value = torch.nn.Linear(width, width, False), torch.nn.Linear(32, 2 * width, False)
        for seed, weight in enumerate(self.parameters()):
            weight.data = noise(seed, *weight.shape) / weight.shape[1] ** 0.5

    def forward(self, tokens, face):
        keys, values = self.key_value(face.to(tokens)).chunk(2, dim=-1)
        return (self.query(tokens) @ keys.mT / 16).softmax(-1) @ values


@patch_node()
def TestOwnWeights(model, transformer):
    """For Flux. As PuLID does, it has ComfyUI load a second model, and passes a note from one block to another."""
    adapter = comfy.model_patcher.ModelPatcher(FaceAttention(transformer.hidden_size), model.load_device, CPU)
    face = noise(3, 1, 5, 32)

    def double(arguments, others):
        out = others["original_block"](arguments)
        arguments["transformer_options"]["face_notes"]["text"] = out["txt"]
        return out | {"img": out["img"] + adapter.model(out["img"], face)}

    def single(arguments, others):
        text = arguments["transformer_options"]["face_notes"]["text"].shape[1]
        tokens = others["original_block"](arguments)["img"]
        return {"img": torch.cat([tokens[:, :text], tokens[:, text:] + adapter.model(tokens[:, text:], face)], dim=1)}

    model.model_options["transformer_options"]["face_notes"] = {}
    model.set_model_patch_replace(double, "dit", "double_block", 1)
    model.set_model_patch_replace(single, "dit", "single_block", 0)
    model.set_additional_models("face", [adapter])


@patch_node()
def TestReadWeights(model, transformer):
    weight = transformer.blocks[1].self_attn.v.weight
    model.add_patches({"diffusion_model.blocks.0.self_attn.v.weight": (weight.float().T.contiguous(),)}, 0.5)


@patch_node(conditioning="CONDITIONING")
def TestCallLayer(model, transformer, conditioning):
    """As NAG packs do, it embeds a second prompt at once, and steers each cross-attention away from it."""
    unwanted = transformer.text_embedding(conditioning[0][0].to(transformer.text_embedding[0].weight))

    def forward(self, x, context, **options):
        texts = context, unwanted.to(context).expand(len(x), -1, -1)
        wanted, other = (type(self).forward(self, x, text, **options) for text in texts)
        steered = 3 * wanted - 2 * other
        return steered * wanted.norm(1, dim=-1, keepdim=True) / steered.norm(1, dim=-1, keepdim=True)

    for index, block in enumerate(transformer.blocks):
        bound = types.MethodType(forward, block.cross_attn)
        model.add_object_patch(f"diffusion_model.blocks.{index}.cross_attn.forward", bound)


@patch_node()
def TestMovesLayer(model, transformer):
    """As KJNodes' NAG does. Under dynamic VRAM, stock then leaves that layer's LoRA out."""
    layers = transformer.text_embedding.to(model.load_device)
    shift = layers(noise(0, 1, layers[0].in_features).to(model.load_device))
    replace_block(model, 0, lambda tokens: tokens + shift)


@patch_node()
def TestReadsWeightInBlock(model, transformer):
    """It computes with another block's weight, and never calls that layer."""

    def add_projection(module, args, out):
        return out + 0.3 * torch.nn.functional.linear(out, transformer.blocks[1].self_attn.v.weight)

    UNDO.enter_context(transformer.blocks[0].register_forward_hook(add_projection))


@patch_node()
def TestCallsLaterLayer(model, transformer):
    """It calls a layer of a block that is not running."""
    hook_first_block(transformer, lambda out: out + 0.3 * transformer.blocks[1].self_attn.v(out))
