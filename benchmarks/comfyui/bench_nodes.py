"""Nodes that write seeded files and inputs, and time each step. This file is copied alone into the server."""

import gc
import io
import json
import math
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import comfy.cldm.cldm
import comfy.controlnet
import comfy.model_management as management
import comfy.nested_tensor
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.text_encoders.wan
import folder_paths
import sentencepiece
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import save_file
from spandrel.architectures.Compact import Compact
from torch import Tensor

NODE_CLASS_MAPPINGS: dict[str, type] = {}
# The clock when the inputs were made, and after each step.
_TIMES: list[float] = []


def _node(*outputs: str, is_cached: bool = False, **inputs: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that registers a function as a node. Unless it `is_cached`, it runs in every prompt."""

    def register(function: Callable[..., Any]) -> None:
        members = {
            "INPUT_TYPES": staticmethod(lambda: {"required": {name: (kind,) for name, kind in inputs.items()}}),
            # A new NaN each time: within ComfyUI's cache keys, one object would equal itself.
            "IS_CHANGED": staticmethod(lambda **unused: 0 if is_cached else float("nan")),
            "RETURN_TYPES": outputs,
            "OUTPUT_NODE": not outputs,
            "FUNCTION": "run",
            "run": staticmethod(lambda **given: function(**given) or ()),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return register


def _note_time() -> None:
    if management.get_torch_device().type == "cuda":
        torch.cuda.synchronize()
    _TIMES.append(time.perf_counter())


# Under dynamic VRAM, ComfyUI's linear layers have no weights until a file's are loaded. With this they do.
_with_all_weights = mock.patch("comfy.memory_management.aimdo_enabled", False)


def _seeded(name: str, shape: torch.Size | tuple[int, ...]) -> Tensor:
    """Random weights, scaled so that activations keep a usual size, since a GPU's speed depends on the values too."""
    noise = torch.randn(shape, device=management.get_torch_device())
    if name.endswith("inv_freq"):
        return noise.abs().add(3).pow(-torch.arange(len(noise), device=noise.device))
    if name.endswith("weight") and noise.ndim > 1:
        return noise / math.sqrt(noise[0].numel())
    is_gain = name.endswith("gamma") or (name.endswith("weight") and noise.ndim == 1)
    return noise / 10 + is_gain


def _save(tensors: dict[str, Tensor], folder: str, name: str, header: dict[str, str] | None = None) -> None:
    save_file(tensors, os.path.join(folder_paths.models_dir, folder, name), header)


@_node(name="STRING", description="STRING")
@_with_all_weights
def BenchWriteModel(name: str, description: str) -> None:
    """Write a model in ComfyUI's layout. `description` has the fields of `report.models.Model`, and `quantisation`."""
    model, weights, lora = json.loads(description), dict[str, Tensor](), dict[str, Tensor]()
    config = getattr(comfy.supported_models, model["kind"])(model["config"])
    config.set_inference_dtype(torch.float32, None)
    torch.manual_seed(0)
    for key, meta_weights in config.get_model({}, "", device=torch.device("meta")).diffusion_model.state_dict().items():
        value, layer = _seeded(key, meta_weights.shape).bfloat16(), key.removesuffix(".weight")
        is_main = "blocks." in key and not any(part in key for part in ("connector", "refiner", "txtfusion"))
        is_matrix = is_main and layer != key and value.ndim == 2 and len(value) >= 256 and value.shape[1] % 256 == 0
        if is_matrix and model["quantisation"]:
            mark, layout, options = model["quantisation"]
            parts = QuantizedTensor.from_float(value, layout, **options).state_dict(key)
            parts[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(mark).encode()), dtype=torch.uint8)
        else:
            parts = {key: value.to(torch.float8_e4m3fn) if model["format"] == "plain fp8" else value}
        weights |= {part: each.cpu().contiguous() for part, each in parts.items()}
        if is_matrix and (rank := model["lora_rank"]):
            for part, shape in (("lora_A", (rank, value.shape[1])), ("lora_B", (len(value), rank))):
                lora[f"diffusion_model.{layer}.{part}.weight"] = (_seeded(key, shape) / 3).bfloat16().cpu()
    header = {"config": json.dumps({"transformer": model["config"]})} if model["config_in_header"] else None
    _save(weights, "diffusion_models", name, header)
    if lora:
        _save(lora, "loras", name)


@_node(name="STRING", shapes="STRING")
@_with_all_weights
def BenchWriteVae(name: str, shapes: str) -> None:
    """`shapes` are of the few weights from which ComfyUI knows which VAE to build."""
    meta_weights = comfy.sd.VAE({key: torch.zeros(shape) for key, shape in json.loads(shapes).items()}).get_sd()
    torch.manual_seed(0)
    _save({key: _seeded(key, each.shape).bfloat16().cpu() for key, each in meta_weights.items()}, "vae", name)


@_node(layers="INT")
def BenchWriteUpscaler(layers: int) -> None:
    """With 16 layers, it has the shape of Real-ESRGAN's model for videos."""
    torch.manual_seed(0)
    weights = {key: _seeded(key, each.shape).cpu() for key, each in Compact(num_conv=layers).state_dict().items()}
    weights = {key: each / 10 if each.ndim == 1 else each for key, each in weights.items()}
    _save(weights, "upscale_models", "upscaler.safetensors")


@_node("CLIP", is_cached=True, layers="INT", hidden="INT")
@_with_all_weights
def BenchTextEncoder(layers: int, hidden: int) -> tuple[Any]:
    """Wan's, with so many layers and a vocabulary of single letters."""
    letters, words = io.BytesIO(), iter(["the quick brown fox jumps over a lazy dog"])
    ids: dict[str, Any] = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=words, model_writer=letters, model_type="char", **ids)
    wan, sizes = comfy.text_encoders.wan, {"num_layers": layers, "d_ff": hidden, "vocab_size": 64}
    target = comfy.supported_models_base.ClipTarget(wan.WanT5Tokenizer, wan.te())
    tokenizer = {"spiece_model": torch.tensor(list(letters.getvalue()), dtype=torch.uint8)}
    clip = comfy.sd.CLIP(target, tokenizer_data=tokenizer, model_options={"umt5xxl_model_config": sizes})
    torch.manual_seed(0)
    for key, weight in clip.cond_stage_model.state_dict().items():
        # T5 does not scale its attention's scores.
        weight.copy_(_seeded(key, weight.shape) / (8 if key.endswith(".q.weight") else 1))
    return (clip,)


@_node("CONTROL_NET", is_cached=True, config="STRING")
@_with_all_weights
def BenchControlNet(config: str) -> tuple[Any]:
    """For a U-Net with that config."""
    settings = json.loads(config) | {"hint_channels": 3, "num_heads": 8, "operations": comfy.ops.manual_cast}
    network = comfy.cldm.cldm.ControlNet(**settings, dtype=management.unet_dtype())
    torch.manual_seed(0)
    for key, weight in network.state_dict().items():
        weight.copy_(_seeded(key, weight.shape))
    return (comfy.controlnet.ControlNet(network, load_device=management.get_torch_device()),)


@_node("MODEL", is_cached=True, model="MODEL")
def BenchBlockPatch(model: Any) -> tuple[Any]:
    """A pack's code round the first block, which changes nothing."""
    model = model.clone()
    model.set_model_patch_replace(lambda given, more: more["original_block"](given), "dit", "double_block", 0)
    return (model,)


@_node("IMAGE", shape="STRING")
def BenchPictures(shape: str) -> tuple[Tensor]:
    return (torch.rand(*json.loads(shape), 3, generator=torch.Generator().manual_seed(1)),)


@_node("STRING", value="STRING", after="*")
def BenchAfter(value: str, after: Any) -> tuple[str]:
    return (value,)


@_node("*", value="*")
def BenchCollect(value: Any) -> tuple[Any]:
    """An earlier prompt's model would otherwise linger until ComfyUI next collects garbage."""
    gc.collect()
    return (value,)


@_node("*", value="*")
def BenchClock(value: Any) -> tuple[Any]:
    _note_time()
    return (value,)


@_node("CONDITIONING", "LATENT", shapes="STRING")
def BenchInputs(shapes: str) -> tuple[Any, Any]:
    sizes, generator = json.loads(shapes), torch.Generator().manual_seed(1)
    text, *latents = (torch.randn(each, generator=generator) for each in ([1, *sizes["text"]], *sizes["latents"]))
    extras = {"pooled_output": torch.randn(1, sizes["pooled"], generator=generator)} if sizes.get("pooled") else {}
    _TIMES.clear()
    _note_time()
    return [[text, extras]], {"samples": comfy.nested_tensor.NestedTensor(latents) if latents[1:] else latents[0]}


@_node("CONDITIONING", "LATENT", is_cached=True, shapes="STRING")
def BenchCachedInputs(shapes: str) -> tuple[Any, Any]:
    return NODE_CLASS_MAPPINGS["BenchInputs"].run(shapes=shapes)  # type: ignore[attr-defined]


@_node("MODEL", model="MODEL", call_path="STRING")
def BenchTimed(model: Any, call_path: str) -> tuple[Any]:
    """Record the time after each step. With a `call_path`, save our model's first call there."""

    def after_step(arguments: dict[str, Any]) -> Tensor:
        _note_time()
        return arguments["denoised"]

    def save_call(executor: Any, *args: Any, **kwargs: Any) -> Any:
        def without_hooks(value: Any) -> Any:
            is_options = isinstance(value, dict) and "wrappers" in value
            return value | {"wrappers": {}, "callbacks": {}, "prefetch_dynamic_vbars": False} if is_options else value

        if not os.path.exists(call_path):
            started, path = time.perf_counter(), model.router.spec.path
            files = {
                "model": path,
                "lora": model.patches and folder_paths.get_full_path("loras", os.path.basename(path)),
            }
            named = {name: without_hooks(each) for name, each in kwargs.items()}
            torch.save(files | {"args": tuple(map(without_hooks, args)), "kwargs": named}, call_path)
            # Saving is no part of the wait for the first step.
            _TIMES[0] += time.perf_counter() - started
        return executor(*args, **kwargs)

    model = model.clone()
    model.set_model_sampler_post_cfg_function(after_step)
    if call_path:
        model.add_wrapper("diffusion_model", save_call)
    return (model,)


@_node(value="*", path="STRING")
def BenchOutput(value: Any, path: str) -> None:
    _note_time()
    value = value["samples"] if isinstance(value, dict) else value
    values = (value.unbind()[0] if value.is_nested else value).flatten()[: 2**22]
    torch.save({"values": values.float().cpu().clone(), "times": _TIMES}, path)
