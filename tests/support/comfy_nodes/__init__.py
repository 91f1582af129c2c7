"""A node pack that the tests install beside ours, in place of text encoders, VAEs and savers."""

import json
import os
import sys
import time
from types import SimpleNamespace

import comfy.model_detection
import comfy.model_management
import comfy.nested_tensor
import comfy.sd
import comfy.supported_models
import comfy.utils
import folder_paths
import torch
from server import PromptServer

from . import architectures as architectures
from . import controls as controls
from . import memory as memory
from . import patches as patches
from . import sampling as sampling
from . import stand_ins as stand_ins
from . import text_encoders as text_encoders
from . import vaes as vaes
from .registry import NODE_CLASS_MAPPINGS as NODE_CLASS_MAPPINGS
from .registry import from_the_pack, node, put, with_all_weights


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


def in_bf16(model, forward, x, timestep, *args, **kwargs):
    """The same call as ComfyUI makes it when it computes in bf16: all is cast but the timesteps."""

    def cast(value):
        if isinstance(value, list):
            return [cast(each) for each in value]
        return value.bfloat16() if torch.is_tensor(value) and value.is_floating_point() else value

    layers = [layer for layer in model.modules() if getattr(layer, "comfy_cast_weights", None) is False]
    for layer in layers:
        layer.comfy_cast_weights = True
    kwargs = {name: value if name == "a_timestep" else cast(value) for name, value in kwargs.items()}
    output = forward(cast(x), timestep, *map(cast, args), **kwargs)
    for layer in layers:
        layer.comfy_cast_weights = False
    return output


@node({"model": "MODEL", "name": "STRING", "also_bf16": "BOOLEAN"}, ("MODEL",))
def TestRecord(model, name, also_bf16):
    """Save the stock model's last call, as the bridge would have sent it, and what it returned."""
    forward_spec = from_the_pack("nodes.bridge.families.forward_spec")
    rules = from_the_pack("nodes.bridge.families.forward_specs").FORWARD_SPECS[type(model.model.model_config).__name__]
    inner, texts = model.model.diffusion_model, []
    forward = getattr(type(inner), forward_spec.forward_name(inner)).__get__(inner)

    def preprocess(text, **options):
        texts.append(({"text": text, **options}, type(inner).preprocess_text_embeds(inner, text, **options)))
        return texts[-1][1]

    def record(*args, **kwargs):
        options = forward_spec.named_arguments(forward)(*args, **kwargs)["transformer_options"]
        if options["sigmas"][0] != options["sample_sigmas"][-2]:
            return forward(*args, **kwargs)
        changing, constant = rules.prepare(inner, forward_spec.named_arguments(forward)(*args, **kwargs))
        inputs, calls = changing | constant, []
        if texts:
            # The processed text is large. Keep the calls that made it.
            calls = [next(call for call, made in texts if torch.equal(made[0], row)) for row in inputs.pop("context")]
        output, rounded = forward(*args, **kwargs), in_bf16(inner, forward, *args, **kwargs) if also_bf16 else None
        put(name, {"inputs": inputs, "texts": calls, "output": output, "in_bf16": rounded})
        return output

    model = model.clone()
    model.add_object_patch(f"diffusion_model.{forward_spec.forward_name(inner)}", record)
    if rules.entry_points:
        model.add_object_patch("diffusion_model.preprocess_text_embeds", preprocess)
    return (model,)


@node({"layouts": "STRING", "name": "STRING"}, is_output=True)
def TestDetect(layouts, name):
    """The names and shapes of the weights of the model that our loader makes ComfyUI detect in these ones."""
    path = os.path.join(folder_paths.get_input_directory(), layouts)
    model = from_the_pack("nodes.bridge.families.weightless").build_weightless(path).model.diffusion_model
    return put(name, {key: list(value.shape) for key, value in model.state_dict().items()})


@node({"file": "STRING", "lora": "STRING", "layer": "STRING", "name": "STRING"}, is_output=True)
def TestLayer(file, lora, layer, name):
    """What one layer makes of an input, under a LoRA or none: in the stock model, and in the family engine."""
    path = folder_paths.get_full_path("diffusion_models", file)
    model = comfy.sd.load_diffusion_model(path)
    if lora:
        loaded = comfy.utils.load_torch_file(folder_paths.get_full_path("loras", lora))
        model = comfy.sd.load_lora_for_models(model, None, loaded, 1.0, 0)[0]
    inner, dtype = model.model.diffusion_model, model.model.get_dtype_inference()
    loader, codec = from_the_pack("dist_backend.worker.loader"), from_the_pack("dist_backend.protocol.codec")
    dtypes = loader.Dtypes(dtype, dtype, from_the_pack("dist_backend.weights.quantisation").INTEGER_FORMATS)
    header = from_the_pack("dist_backend.weights.files").read_header(path)
    store = loader.build_model(header, dtypes, model.load_device).store

    def hold(tensor):
        store.patch_tensors[slot := str(len(store.patch_tensors))] = tensor
        return codec.TensorRef(slot)

    patches = from_the_pack("nodes.bridge.families.lora").as_data(model, inner).get(key := f"{layer}.weight", ())
    store.set_patches({key: [each.with_tensors(hold) for each in patches]}, list(store.patch_tensors))
    store.place(1, None, 1.0, lambda activity: None)
    comfy.model_management.load_models_gpu([model])
    module = inner.get_submodule(layer)
    x = torch.randn(1, 5, module.in_features, generator=torch.Generator().manual_seed(0)).to(model.load_device, dtype)
    # The first call uses a LoRA's sum before it is rounded.
    module(x)
    return put(name, (module(x).cpu(), store.layers[key](x).cpu()))


@node({"name": "STRING"}, is_output=True)
def TestPositionsInBf16(name):
    """Qwen-Image's positions for a latent of 2 x 700, and PixArt's table for one of 6 x 260."""
    from comfy.ldm.pixart.pixartms import get_2d_sincos_pos_embed_torch
    from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel

    x = torch.zeros(1, 16, 1, 2, 700, dtype=torch.bfloat16)
    qwen = QwenImageTransformer2DModel.process_img(SimpleNamespace(patch_size=2), x)[1]
    return put(name, (qwen, get_2d_sincos_pos_embed_torch(192, 130, 3, 2, 64, dtype=torch.bfloat16)))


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


@PromptServer.instance.routes.post("/test/exec")
async def restart_in_place(request):
    """How ComfyUI-Manager restarts the server. What is run matters less than that the pid stays."""
    os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(60)"])


# Stands in for an update of ComfyUI that moves something.
if os.environ.get("TEST_REMOVE_FROM_COMFY"):
    delattr(comfy.model_detection, os.environ["TEST_REMOVE_FROM_COMFY"])
