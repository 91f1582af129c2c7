"""Looking at, and competing for, the memory that ComfyUI shares with the workers."""

import gc
import mmap

import comfy.model_management as management
import torch

from .registry import from_the_pack, node, put


@node({"model": "MODEL", "name": "STRING"}, is_output=True)
def TestWeightsHeld(model, name):
    """The bytes of the model's weights that are in this process's memory, to the page."""
    held = 0
    with open("/proc/self/pagemap", "rb") as pages:
        for each in model.model.diffusion_model.state_dict().values():
            pages.seek(each.data_ptr() // mmap.PAGESIZE * 8)
            held += sum(flags >> 7 for flags in pages.read(each.nbytes // mmap.PAGESIZE * 8)[7::8]) * mmap.PAGESIZE
    return put(name, held)


@node({"latent": "LATENT", "action": "STRING", "name": "STRING"}, ("LATENT",))
def TestMemory(latent, action, name):
    """Between two samplers: act as one side does when it is short of memory, and save what each side then has."""
    # An earlier test's patch may refer to its own MODEL, which then lingers.
    gc.collect()
    memory, remote = from_the_pack("nodes.bridge.memory"), from_the_pack("nodes.bridge.remote")
    device = management.get_torch_device()

    def one_byte_short():
        """As `free_memory` asks."""
        ours = (each for each in management.current_loaded_models if type(each.model) is memory.DeviceMemory)
        next(each for each in ours if each.model.device == str(device)).model_unload(1)

    # On Windows, this includes what other processes have.
    seems_free = torch.cuda.mem_get_info(device)[0] - 2**20
    {
        "nothing": lambda: None,
        "comfyui needs a little": one_byte_short,
        "comfyui needs what seems free": lambda: management.free_memory(seems_free, device),
        "comfyui needs everything": lambda: management.free_memory(1e15, device),
        "the workers need what seems free": lambda: memory.make_room(
            [str(device)], seems_free - management.minimum_inference_memory()
        ),
        "the workers need everything": lambda: memory.make_room([str(device)], 10**15),
    }[action]()
    own = [each for each in management.loaded_models() if not getattr(each, "is_weightless", False)]
    status = remote.POOL.status()
    names = [type(each.model).__name__ for each in own if each.loaded_size() or not each.model_size()]
    held = [each["weight_bytes"] for each in status["workers"]]
    put(name, (names, [each["name"] for each in status["models"] if each["weight_bytes"]], held))
    return (latent,)
