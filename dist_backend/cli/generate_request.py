"""What `generate`'s flags ask for, checked before any model is loaded."""

import itertools
import json
import math
from argparse import Namespace
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ..errors import InputError
from ..planning.config import ParallelConfig
from ..pool.logs import log

_PASSED_ON = (
    *("height", "width", "num_frames", "num_inference_steps", "max_sequence_length"),
    *("guidance_scale", "true_cfg_scale", "strength"),
)


def config_of(arguments: Namespace, gpus: int) -> ParallelConfig:
    offloads = {"sequential": arguments.enable_sequential_cpu_offload, "model": arguments.enable_model_cpu_offload}
    given = {field.name: getattr(arguments, field.name) for field in fields(ParallelConfig) if field.name in arguments}
    given["attn_layer_num_for_pp"] = ",".join(arguments.attn_layer_num_for_pp)
    given["warmup_steps"] = max(1, arguments.warmup_steps)
    config = ParallelConfig(**given, offload=next(filter(offloads.get, offloads), "none"))
    degrees = (value for name, value in given.items() if name.endswith("_degree") and name != "fsdp_degree")
    workers = math.prod(degrees) * (1 + config.use_cfg_parallel)
    # xDiT takes as many GPUs as its degrees multiply to.
    takes_some = config.devices == "auto" and not config.pool_name and 0 < workers < gpus
    return replace(config, devices=f"0-{workers - 1}") if takes_some else config


def compiler_of(arguments: Namespace) -> str | None:
    if arguments.use_onediff:
        log.warning("OneDiff cannot run: its compilers need torch 2.5.1 or older. Using torch.compile instead.")
    wanted = {"inductor": arguments.use_torch_compile or arguments.use_onediff, "cudagraphs": arguments.use_cuda_graph}
    if all(wanted.values()):
        raise InputError("--use_cuda_graph cannot be combined with compiling. Choose one.")
    compiler = next(filter(wanted.get, wanted), None)
    if arguments.use_fast_attn and (compiler or arguments.ring_degree * arguments.pipefusion_parallel_degree > 1):
        raise InputError("--use_fast_attn cannot be combined with compiling, a ring or PipeFusion. Choose one.")
    if arguments.use_fbcache and arguments.pipefusion_parallel_degree > 1:
        raise InputError("--use_fbcache cannot be combined with PipeFusion. Choose one.")
    return compiler


def prompts_of(arguments: Namespace) -> dict[str, Any]:
    """The pipeline's arguments for the prompts and the picture."""
    prompts, negatives = arguments.prompt, arguments.negative_prompt
    if len(negatives) not in (0, 1, len(prompts)):
        raise InputError(
            f"There are {len(prompts)} prompt(s) and {len(negatives)} negative ones. Give one for all, or one each."
        )
    found = {"prompt": prompts}
    if negatives:
        found["negative_prompt"] = negatives * (len(prompts) // len(negatives))
    if arguments.last_image and not arguments.image:
        raise InputError("--last_image needs a first frame too. Give one with --image.")
    pictures = {"image": arguments.image, "last_image": arguments.last_image}
    return found | {name: _picture(name, path) for name, path in pictures.items() if path}


def _picture(flag: str, path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image) or image
            if upright.mode.startswith("I"):
                # Pillow would clip 16-bit greys at 255.
                upright = upright.convert("I").point(lambda value: value / 257 + 0.5)
            return upright.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"--{flag} cannot be read: {error}. Give a PNG or JPEG file.") from None


def loras_of(arguments: Namespace) -> list[tuple[str, Path, float]]:
    """Each LoRA's transformer, file and strength."""
    files = {"transformer": arguments.lora, "transformer_2": arguments.low_noise_lora}
    found, scales = [(name, path) for name in files for path in files[name]], arguments.lora_scale
    if len(scales) not in (1, len(found)):
        raise InputError(f"There are {len(found)} LoRA(s) and {len(scales)} scales. Give one for all, or one each.")
    return [(name, path.expanduser(), scale) for (name, path), scale in zip(found, itertools.cycle(scales))]


def require_fits(arguments: Namespace, index: Mapping[str, Any]) -> None:
    """Refuse what the model, whose model_index.json is `index`, would silently ignore."""
    if arguments.last_image and index.get("expand_timesteps"):
        raise InputError("Wan 2.2's 5B model takes no --last_image. Leave it out, or choose another model.")
    if arguments.low_noise_lora and not any(index.get("transformer_2", ())):
        raise InputError("This model has only one transformer, so it takes no --low_noise_lora. Use --lora.")
    if arguments.lora and not any(index.get("transformer", ())):
        raise InputError("This model has only the low-noise transformer. Use --low_noise_lora in place of --lora.")


def call_of(arguments: Namespace, prompts: dict[str, Any], name: str, known: Collection[str]) -> dict[str, Any]:
    """All the arguments for the pipeline of that `name`, whose parameters are `known`."""
    call = {each: value for each in _PASSED_ON if (value := getattr(arguments, each)) is not None} | prompts
    # xDiT's scripts give every model a number of frames.
    if "num_frames" not in known and call.pop("num_frames", 1) > 1:
        log.warning("%s makes pictures, so --num_frames has no effect.", name)
    if arguments.num_images_per_prompt > 1:
        call[f"num_{'videos' if 'num_videos_per_prompt' in known else 'images'}_per_prompt"] = (
            arguments.num_images_per_prompt
        )
    if unknown := [each for each in call if each not in known]:
        raise InputError(f"{name} takes no --{unknown[0]}. Leave it out, or choose another model.")
    if "image" not in call and "ImageToVideo" in name:
        raise InputError(f"{name} starts from a picture. Give one with --image.")
    if "true_cfg_scale" in known and any(arguments.negative_prompt) and call.get("true_cfg_scale", 1) <= 1:
        log.warning("Flux reads a negative prompt only with --true_cfg_scale above 1.")
    if arguments.no_use_resolution_binning and "use_resolution_binning" in known:
        call["use_resolution_binning"] = False
    return call


def captions_in(path: Path) -> list[str]:
    try:
        captions = [each["caption"].strip() for each in json.loads(path.read_bytes())["annotations"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        captions = []
    if not captions:
        raise InputError(f"{path} has no annotations with captions. Give --coco_path one of COCO's captions_*.json.")
    return captions
