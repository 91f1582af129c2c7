"""Changes that last for one call, or one sampling."""

import types
from unittest import mock

import comfy.ldm.wan.model
import comfy.model_management
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP

from ..registry import node
from .common import patch_node
from .objects import blocks_backwards


@patch_node()
def TestSwapBlocksInWrapper(model, transformer):
    """Only the early steps skip the second block."""
    first_only = torch.nn.ModuleList(transformer.blocks[:1])

    def wrapper(apply_model, call):
        with mock.patch.object(transformer, "blocks", first_only if call["timestep"][0] > 0.9 else transformer.blocks):
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


@patch_node()
def TestSetMethodWhileSampling(model, transformer):
    def wrapper(executor, *args, **kwargs):
        with mock.patch.object(transformer, "forward_orig", types.MethodType(blocks_backwards, transformer)):
            return executor(*args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "backwards", wrapper)


@patch_node()
def TestWrapTransformer(model, transformer):
    def wrapper(executor, x, *args, **kwargs):
        return (executor(x, *args, **kwargs) + executor(x.flip(-1), *args, **kwargs).flip(-1)) / 2

    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "mirror", wrapper)


class SwitchedBlock:
    """While the switch is on, the block's self-attention returns its values. It holds the block, as STG's does."""

    def __init__(self, block, switch):
        self.block, self.switch = block, switch

    def __call__(self, arguments, others):
        stock = comfy.ldm.wan.model.optimized_attention

        def attention(q, k, v, *args, **kwargs):
            return v if self.switch.is_on and q.shape == v.shape else stock(q, k, v, *args, **kwargs)

        with mock.patch.object(comfy.ldm.wan.model, "optimized_attention", attention):
            return others["original_block"](arguments)


class SwitchingGuider(comfy.samplers.CFGGuider):
    def __init__(self, model):
        super().__init__(model := model.clone())
        self.switch = types.SimpleNamespace(is_on=False)
        block = model.get_model_object("diffusion_model.blocks.0")
        model.set_model_patch_replace(SwitchedBlock(block, self.switch), "dit", "double_block", 0)

    def predict_noise(self, *args, **kwargs):
        usual = super().predict_noise(*args, **kwargs)
        with mock.patch.object(self.switch, "is_on", True):
            return 2 * usual - super().predict_noise(*args, **kwargs)


@node({"model": "MODEL", "positive": "CONDITIONING", "negative": "CONDITIONING", "cfg": "FLOAT"}, ("GUIDER",))
def TestSwitchingGuider(model, positive, negative, cfg):
    guider = SwitchingGuider(model)
    guider.set_conds(positive, negative)
    guider.set_cfg(cfg)
    return (guider,)


@patch_node()
def TestUnderAutocast(model, transformer):
    def wrapper(apply_model, call):
        with torch.autocast(call["input"].device.type, torch.bfloat16):
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


@patch_node()
def TestGuideByGradient(model, transformer):
    def wrapper(apply_model, call):
        with torch.inference_mode(False), torch.enable_grad():
            x = call["input"].clone().requires_grad_()
            output = apply_model(x, call["timestep"].clone(), **call["c"])
            return output.detach() + 0.1 * output.requires_grad

    model.set_model_unet_function_wrapper(wrapper)


@node({"model": "MODEL", "other": "MODEL"}, ("MODEL",))
def TestSwitchClones(model, other):
    """Averages two clones of one model, loading each in turn."""

    def wrapper(apply_model, call):
        running, outputs = model.model.current_patcher, []
        for each in (other, running):
            comfy.model_management.load_models_gpu([each])
            outputs.append(apply_model(call["input"], call["timestep"], **call["c"]))
        return sum(outputs) / 2

    (model := model.clone()).set_model_unet_function_wrapper(wrapper)
    return (model,)
