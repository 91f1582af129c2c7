"""In a prompt with one of our models, a text encoder runs where it need not push that model off the GPUs."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.model_management as management
import comfy.sd
import torch
from torch import nn

from ....dist_backend.errors import name_size
from ....dist_backend.planning.encoder import encoder_bytes_by_gpu
from ....dist_backend.utils.devices import RESERVED_BYTES
from ..devices import plans_of_models
from ..prompt_files import PromptFiles
from ..prompt_graph import running_prompts
from ..remote import MEMORY, POOL
from .gpus import gpu_rooms


class _Placed(NamedTuple):
    # What the choice was made for: the workers' devices, their models' bytes, and the encoder's modules.
    case: object
    # An `EncoderParts`, or None if it stays as it is.
    parts: Any


_PLACED: "weakref.WeakKeyDictionary[nn.Module, _Placed]" = weakref.WeakKeyDictionary()


def take_over_encoding() -> None:
    comfy.sd.CLIP.encode_from_tokens = _where_it_fits(comfy.sd.CLIP.encode_from_tokens)


def _where_it_fits(encode: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(encode)
    def encode_from_tokens(clip: Any, *args: Any, **kwargs: Any) -> Any:
        if not (plans := plans_of_models(running_prompts())):
            return encode(clip, *args, **kwargs)
        needed = clip.patcher.model_size() + management.minimum_inference_memory() + RESERVED_BYTES
        if management.get_free_memory(clip.patcher.load_device) < needed:
            # Workers that are starting would take memory that ComfyUI has just counted as free.
            POOL.wait_for_start()
        parts = _parts_of(clip, {device for plan in plans for device in plan.local_devices})
        MEMORY.note_encoder(parts.patchers if parts else [clip.patcher])
        return encode(parts.standing_in_for(clip) if parts else clip, *args, **kwargs)

    return encode_from_tokens


def _parts_of(clip: Any, devices: set[str]) -> Any:
    from .parts import EncoderParts, can_move, can_spread

    patcher, model, main = clip.patcher, clip.cond_stage_model, management.get_torch_device()
    if main.type != "cuda" or str(main) not in devices or patcher.model is not model or not can_move(patcher):
        return None
    case = devices, (models := PromptFiles.read().model_bytes), list(map(id, model.modules()))
    if model in _PLACED and _PLACED[model].case == case:
        return _PLACED[model].parts
    for each in getattr(_PLACED.pop(model, _Placed(None, None)).parts, "patchers", ()):
        management.unload_model_and_clones(each, all_devices=True)
    # A GPU that the config leaves out may be meant for something else.
    rooms = [each if each.has_worker else each._replace(size=0) for each in gpu_rooms()]
    found = encoder_bytes_by_gpu(rooms, patcher.model_size(), models, main.index, management.minimum_inference_memory())
    by_size = sorted(enumerate(found), key=lambda each: -each[1])
    sizes = {torch.device("cuda", number): size for number, size in by_size if size}
    parts = EncoderParts(patcher, sizes) if [*sizes] != [main] and (len(sizes) == 1 or can_spread(model)) else None
    if parts:
        where = (f"{name_size(each.model_size())} on GPU {each.load_device.index}" for each in parts.patchers)
        logging.info("Parallel DiT: to stay loaded beside the model, the text encoder has %s.", " and ".join(where))
    _PLACED[model] = _Placed(case, parts)
    return parts
