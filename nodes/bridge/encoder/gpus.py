"""The GPUs that ComfyUI could put a text encoder on."""

import logging
from typing import Any

import comfy.model_management as management
import nodes as comfy_nodes
import torch

from ....dist_backend.errors import name_size
from ....dist_backend.planning.encoder import GpuRoom, freest_gpu
from ....dist_backend.utils.devices import free_gpu_bytes, gpu_count
from ..devices import plans_of_models
from ..prompt_graph import running_prompts
from ..remote import POOL


def on_freest_gpu(clip: Any) -> Any:
    """Stock's own node moves it."""
    select, count = comfy_nodes.NODE_CLASS_MAPPINGS.get("SelectCLIPDevice"), torch.cuda.device_count()
    if management.get_torch_device().type != "cuda" or count < 2 or select is None:
        remedy = " Start ComfyUI with --cuda-device all." * (select is not None and count < gpu_count())
        logging.info("Parallel DiT: the text encoder stays where it is, since ComfyUI can use no other GPU.%s", remedy)
        return clip
    rooms = gpu_rooms()
    chosen = freest_gpu(rooms, clip.patcher.model_size(), management.get_torch_device().index or 0)
    logging.info("Parallel DiT: the text encoder goes on GPU %d, which has %s.", chosen, name_size(rooms[chosen].size))
    return select.execute(clip, f"gpu:{chosen}")[0]


def gpu_rooms() -> list[GpuRoom]:
    plans = plans_of_models(running_prompts()) or filter(None, [POOL.running_plan()])
    sampling = {device for plan in plans for device in plan.local_devices}
    return [GpuRoom(_room(number), f"cuda:{number}" in sampling) for number in range(torch.cuda.device_count())]


def _room(number: int) -> int:
    """What other programs leave, so that the choice does not depend on which models happen to be loaded.

    NVML is asked, because asking CUDA would open a context on each GPU.
    """
    device, properties = torch.device("cuda", number), torch.cuda.get_device_properties(number)
    if (free := free_gpu_bytes(str(properties.uuid))) is None:
        return properties.total_memory
    loaded = (each.model for each in management.current_loaded_models if each.device == device and each.model)
    # Dynamic VRAM does not take its memory from torch.
    paged = sum(each.loaded_size() for each in loaded if each.is_dynamic())
    return free + torch.cuda.memory_reserved(device) + paged + POOL.weight_bytes(str(device))
