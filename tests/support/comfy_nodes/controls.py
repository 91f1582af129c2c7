"""ControlNets of ComfyUI's own classes, as narrow as the tiny models."""

import json
import sys

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.ldm.lumina.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import folder_paths
import torch

from .registry import node, put, with_all_weights

PARTS = {"operations": comfy.ops.manual_cast, "dtype": torch.float32}


def stock_module():
    return next(module for name, module in list(sys.modules.items()) if name.endswith("nodes_model_patch"))


def supir_without_adapters(**parts):
    """SUPIR's own network fits only SDXL at full size. No transformer calls it."""
    return torch.nn.ModuleDict({"project_modules": torch.nn.Linear(2, 2)})


def for_unet(**settings):
    sizes = {"image_size": 32, "in_channels": 4, "model_channels": 320, "hint_channels": 3, "context_dim": 768}
    layers = {"num_heads": 8, "use_spatial_transformer": True, "legacy": False, "transformer_depth_middle": 1}
    return comfy.cldm.cldm.ControlNet(**sizes, **layers, **settings)


def network(kind, config):
    # Each is looked up when it is asked for, because an older ComfyUI lacks some.
    kinds = {
        "flux": lambda: comfy.ldm.flux.controlnet.ControlNetFlux,
        "qwen": lambda: stock_module().QwenImageBlockWiseControlNet,
        "z_image": lambda: comfy.ldm.lumina.controlnet.ZImage_Control,
        "uni3c": lambda: comfy.ldm.wan.uni3c.WanUni3CControlnet,
        "uso": lambda: stock_module().SigLIPMultiFeatProjModel,
        "multitalk": lambda: stock_module().MultiTalkModelPatch,
        "unet": lambda: for_unet,
        "supir": lambda: supir_without_adapters,
    }
    with with_all_weights():
        return kinds[kind]()(**json.loads(config), **PARTS)


@node({"kind": "STRING", "config": "STRING", "name": "STRING"}, is_output=True)
def TestControlLayout(kind, config, name):
    return put(name, {key: list(value.shape) for key, value in network(kind, config).state_dict().items()})


@node({"kind": "STRING", "config": "STRING", "file": "STRING"}, ("MODEL_PATCH", "CONTROL_NET"))
def TestControlLoader(kind, config, file):
    model, weights = (
        network(kind, config),
        comfy.utils.load_torch_file(folder_paths.get_full_path("model_patches", file)),
    )
    model.load_state_dict(stock_module().z_image_convert(weights) if kind == "z_image" else weights)
    device = comfy.model_management.get_torch_device()
    if kind in ("flux", "unet"):
        return None, comfy.controlnet.ControlNet(model, load_device=device, extra_conds=["y", "guidance"])
    return comfy.model_patcher.CoreModelPatcher(model, device, comfy.model_management.unet_offload_device()), None


class Residuals(torch.nn.Module):
    """In place of a ControlNet's own network. Its output follows the latent, and leaves the first block alone."""

    dtype = torch.float32

    def __init__(self, kind, width):
        super().__init__()
        self.kind, self.width = kind, width
        # Dynamic VRAM cannot load a model that has no weights.
        self.unused = comfy.ops.manual_cast.Linear(8, 8)
        self.unused.load_state_dict(torch.nn.Linear(8, 8).state_dict())

    def forward(self, x, **others):
        tokens = torch.nn.functional.avg_pool2d(x.flatten(1, -3), 2, ceil_mode=True).flatten(2).mT
        return {self.kind: [None, tokens.repeat(1, 1, self.width // tokens.shape[2])]}


@node({"kind": "STRING", "width": "INT"}, ("CONTROL_NET",))
def TestResiduals(kind, width):
    return (comfy.controlnet.ControlNet(Residuals(kind, width), load_device=comfy.model_management.get_torch_device()),)


@node({"model_patch": "MODEL_PATCH", "change": "STRING"}, ("MODEL_PATCH",))
def TestChangeModelPatch(model_patch, change):
    layer = model_patch.model.controlnet_blocks[0].output_proj
    if change == "weight":
        layer.weight.data[::2] *= -3
    if change == "hook":
        layer.register_forward_hook(lambda module, args, out: -3 * out)
    return (model_patch,)
