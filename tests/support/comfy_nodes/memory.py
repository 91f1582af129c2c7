"""Looking at, and competing for, the memory that ComfyUI shares with the workers."""

import dataclasses
import gc
import mmap
from unittest import mock

import comfy.model_management as management
import torch

from .patches.common import UNDO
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
        "the workers need what seems free": lambda: remote.MEMORY.make_room(
            [str(device)], seems_free - management.minimum_inference_memory(), False
        ),
        "the workers need everything": lambda: remote.MEMORY.make_room([str(device)], 10**15, False),
    }[action]()
    own = [each for each in management.loaded_models() if not getattr(each, "is_weightless", False)]
    status = remote.POOL.status()
    names = [type(each.model).__name__ for each in own if each.loaded_size() or not each.model_size()]
    held = [each["weight_bytes"] for each in status["workers"]]
    put(name, (names, [each["name"] for each in status["models"] if each["weight_bytes"]], held))
    return (latent,)


@node({"kinds": "STRING", "name": "STRING"}, is_output=True)
def TestPlacements(kinds, name):
    """Leave the planner only these kinds of placement, where they suit, until the patches are undone."""
    placer = from_the_pack("dist_backend.planning.placement_choice").Placer
    usual = placer._kinds.fget
    UNDO.enter_context(
        mock.patch.object(placer, "_kinds", property(lambda self: usual(self) & {*kinds.split()} or usual(self)))
    )
    return put(name, None)


@node({"name": "STRING"}, is_output=True)
def TestLoadedBytes(name):
    """For each GPU, the bytes of the models that ComfyUI itself has there."""
    own = [each for each in management.loaded_models() if not getattr(each, "is_weightless", False)]
    gpus = range(torch.cuda.device_count())
    return put(name, [sum(each.loaded_size() for each in own if each.load_device.index == at) for at in gpus])


@node({"gigabytes": "FLOAT", "name": "STRING"}, is_output=True)
def TestLittleRam(gigabytes, name):
    ram = from_the_pack("dist_backend.utils.ram")
    UNDO.enter_context(mock.patch.object(ram, "available_ram", lambda: gigabytes * 1e9))
    UNDO.enter_context(mock.patch.object(ram.psutil, "swap_memory", lambda: mock.Mock(free=0)))
    return put(name, None)


@node({"name": "STRING"}, is_output=True)
def TestSlowLink(name):
    """The planner takes the workers for equal, and their link for far too slow to share out tokens."""
    measurements = from_the_pack("dist_backend.pool.measurements").Measurements

    def rates(*arguments, real=measurements.rates):
        found = real(*arguments)
        return dataclasses.replace(found, together=found.alone, speeds=(), link=1e5, pair_link=0, latency=1e-6)

    UNDO.enter_context(mock.patch.object(measurements, "rates", rates))
    return put(name, None)
