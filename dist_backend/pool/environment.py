"""The environment variables of a worker."""

import os
from collections.abc import Sequence

from ..utils import system
from ..utils.devices import visible_to
from ..utils.envs import ADDRESS_VARIABLE, MODELS_VARIABLE, SECRET_VARIABLE

# Set for another launcher's processes, or making diffusers attend in a way that cannot be intercepted.
_DROPPED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "NCCL_COMM_ID", "DIFFUSERS_ATTN_BACKEND")
_OURS = (SECRET_VARIABLE, ADDRESS_VARIABLE, MODELS_VARIABLE)
_ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# glibc would hand each freed tensor back to the system and fault in fresh pages for the next. As on a GPU, a CPU worker
# keeps them until its run ends.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def worker_environment(
    devices: Sequence[str], rank: int, peer_to_peer: bool, interface: str | None = None, nccl_shm: bool = True
) -> dict[str, str]:
    """The parent's environment, adjusted for a worker. Its own GPU is its `cuda:0`.

    `devices` are this machine's. With no network `interface`, the workers talk over loopback alone.
    """
    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED + _OURS}
    for name in _ALLOCATOR_SETTINGS:
        # ComfyUI picks cudaMallocAsync for itself, and NCCL cannot share that memory between processes.
        options = [option for option in environment.pop(name, "").split(",") if option and "backend:" not in option]
        if options:
            environment[name] = ",".join(options)
    environment.setdefault("OMP_NUM_THREADS", str(max(1, system.usable_cores() // len(devices))))
    # Every worker runs a patch's code, and must go through its sets in the same order.
    if not environment.get("PYTHONHASHSEED", "").isdigit():
        environment["PYTHONHASHSEED"] = "0"
    # Ulysses, ring and the shards each have a communicator. Used at once, they can deadlock unless NCCL orders them.
    environment.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    name = interface or system.loopback_interface()
    network = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    # Between machines, the operator's own settings take priority.
    environment = network | environment if interface else environment | network | {"NCCL_IB_DISABLE": "1"}
    environment |= {
        # NCCL's status service takes a fixed port, which a second pool would want too.
        "NCCL_RAS_ENABLE": "0",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }
    if devices[rank] == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
        if not any(name.startswith("MALLOC_") for name in environment):
            environment |= _KEEP_FREED_MEMORY
    else:
        environment |= visible_to(devices, rank)
    if devices[rank] != "cpu" and devices.count(devices[rank]) > 1:
        # Only tests put several ranks on one GPU. NCCL allows it from 2.30, and before that between "hosts".
        environment |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_HOSTID": f"parallel-dit-{rank}"}
    if not peer_to_peer:
        environment["NCCL_P2P_DISABLE"] = "1"
    if not nccl_shm:
        environment["NCCL_SHM_DISABLE"] = "1"
    return environment
