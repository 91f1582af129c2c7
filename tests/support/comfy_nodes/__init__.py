"""A node pack that the tests install beside ours, in place of text encoders, VAEs and savers."""

import gc
import json
import os
import sys
import time
from types import SimpleNamespace

import comfy.model_detection
import comfy.model_management
import comfy.nested_tensor
import comfy.quant_ops
import comfy.sd
import comfy.supported_models
import comfy.utils
import folder_paths
import torch
from aiohttp import web
from server import PromptServer

from . import architectures as architectures
from . import controls as controls
from . import memory as memory
from . import patches as patches
from . import queue as queue
from . import sampling as sampling
from . import sparse as sparse
from . import stand_ins as stand_ins
from . import text_encoders as text_encoders
from . import vaes as vaes
from .registry import NODE_CLASS_MAPPINGS as NODE_CLASS_MAPPINGS
from .registry import node, put, with_all_weights


def nested(tensors):
    return tensors[0] if len(tensors) == 1 else comfy.nested_tensor.NestedTensor(tensors)


@node({"name": "STRING"}, ("CONDITIONING", "CONDITIONING", "LATENT"))
def TestInputs(name):
    inputs = torch.load(os.path.join(folder_paths.get_input_directory(), name), weights_only=True)
    for conditioning in (inputs["positive"], inputs["negative"]):
        for _, extras in conditioning:
            if torch.is_tensor(extras.get("clip_vision_output")):
                extras["clip_vision_output"] = SimpleNamespace(
                    **dict.fromkeys(("penultimate_hidden_states", "last_hidden_state"), extras["clip_vision_output"])
                )
    latent = {"samples": nested(inputs["samples"])}
    if inputs["mask"] is not None:
        latent["noise_mask"] = nested(inputs["mask"])
    return inputs["positive"], inputs["negative"], latent


@node({"height": "INT", "width": "INT"}, ("LATENT",))
def TestVastLatent(height, width):
    return ({"samples": torch.ones(()).expand(1, 16, 1, height, width)},)


@node({"latent": "LATENT", "name": "STRING"}, is_output=True)
def TestSave(latent, name):
    samples = latent["samples"]
    return put(name, list(samples.unbind()) if samples.is_nested else [samples])


def config_of(description):
    kind, config = json.loads(description)
    return (
        getattr(comfy.supported_models, kind)(config)
        if kind
        else comfy.model_detection.model_config_from_unet_config(config)
    )


def detect(weights, prefix, *args, metadata=None, stock=comfy.model_detection.model_config_from_unet, **kwargs):
    """ComfyUI builds some models only at full width, over a gigabyte a file. A file that asks gets one narrower."""
    found = stock(weights, prefix, *args, metadata=metadata, **kwargs)
    if "narrowed" not in (metadata or {}):
        return found
    narrow = config_of(metadata["narrowed"])
    assert narrow.unet_config["image_model"] == found.unet_config["image_model"]
    narrow.quant_config = found.quant_config
    return narrow


comfy.model_detection.model_config_from_unet = detect


@node({"config": "STRING", "name": "STRING"}, is_output=True)
def TestLayout(config, name):
    """The names and shapes of the weights of ComfyUI's class for this config."""
    model_config = config_of(config)
    model_config.set_inference_dtype(torch.float32, None)
    with with_all_weights():
        model = model_config.get_model({}, "", device=torch.device("meta"))
    return put(name, {key: list(value.shape) for key, value in model.diffusion_model.state_dict().items()})


@node({"model": "MODEL", "kind": "STRING"}, ("MODEL",))
def TestThirdPartyPatch(model, kind):
    model, inner = model.clone(), model.model.diffusion_model
    if kind == "patch":
        model.set_model_patch(lambda arguments: arguments, "someones_patch")
    else:
        inner.someones_note, inner.forward_orig = 3, inner.forward_orig
        inner.register_forward_hook(lambda module, args, out: out * 2)
    return (model,)


@node({"latent": "LATENT"}, ("IMAGE",))
def TestAsImage(latent):
    return (latent["samples"],)


@node({"first": "CONDITIONING", "second": "CONDITIONING"}, ("CONDITIONING",), OUTPUT_IS_LIST=(True,))
def TestPromptList(first, second):
    return ([first, second],)


@node({"first": "INT", "second": "INT"}, ("INT",), OUTPUT_IS_LIST=(True,))
def TestStepList(first, second):
    return ([first, second],)


@node({"seconds": "FLOAT", "name": "STRING"}, is_output=True)
def TestWait(seconds, name):
    """Like a slow stock node, it looks for a cancel only now and then."""
    time.sleep(seconds)
    comfy.model_management.throw_exception_if_processing_interrupted()
    return put(name, None)


@node({"latent": "LATENT"}, ("LATENT",), INPUT_IS_LIST=True)
def TestBatchList(latent):
    return ({"samples": torch.cat([each["samples"] for each in latent])},)


@node({"image": "IMAGE"}, ("LATENT",))
def TestAsLatent(image):
    return ({"samples": image},)


@node({"text": "STRING"}, ("*",))
def TestChoice(text):
    return (text,)


@node({"name": "STRING"}, is_output=True)
def TestModules(name):
    return put(name, list(sys.modules))


@PromptServer.instance.routes.post("/test/collect")
async def collect_garbage(request):
    return web.json_response(gc.collect())


@PromptServer.instance.routes.post("/test/exec")
async def restart_in_place(request):
    """How ComfyUI-Manager restarts the server. What is run matters less than that the pid stays."""
    os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(60)"])


# Stands in for an update of ComfyUI that moves something.
if moved := os.environ.get("TEST_REMOVE_FROM_COMFY"):
    delattr(sys.modules[moved.rpartition(".")[0]], moved.rpartition(".")[2])


@node({"name": "STRING"}, is_output=True)
def TestFormats(name):
    return put(name, list(comfy.quant_ops.QUANT_ALGOS))
