"""`parallel-dit worker`."""

import logging
import os
import socket
from argparse import Namespace

import psutil
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from ..cluster.agent import Agent
from ..cluster.roster import Roster, TorchrunEnv
from ..errors import InputError
from ..planning.config import ParallelConfig
from ..planning.plan import make_plan
from ..pool.environment import worker_environment
from ..pool.logs import log
from ..utils import system
from ..utils.envs import ADDRESS_VARIABLE, COMFYUI_VARIABLE, MODELS_VARIABLE, UNSHARED_STORE, read_secret


def run(arguments: Namespace) -> int:
    env, secret = TorchrunEnv.from_environment(), read_secret()
    # An orphan would keep the port from the next torchrun.
    system.die_with_parent()
    log.setLevel(logging.INFO)
    if env.agent_has_store and env.size > env.local_size:
        log.warning("A lost machine can rejoin only if torchrun has --rdzv-backend c10d and %s=1.", UNSHARED_STORE)
    if missing := [folder for folder in arguments.models if not folder.is_dir()]:
        raise InputError(f"{missing[0]} is not a folder. Give --models the folders that hold this machine's models.")
    if arguments.comfyui and not (arguments.comfyui / "comfy" / "model_patcher.py").is_file():
        raise InputError(f"{arguments.comfyui} is no ComfyUI. Give --comfyui the folder that has its main.py.")
    devices, address = _devices(arguments.devices, env.local_size), _address(arguments.address, env)
    folders = os.pathsep.join([*(str(folder.resolve()) for folder in arguments.models), HF_HUB_CACHE])
    own, interface = {ADDRESS_VARIABLE: address, MODELS_VARIABLE: folders}, _interface(address)
    own[COMFYUI_VARIABLE] = str(arguments.comfyui.resolve()) if arguments.comfyui else ""

    def environment(peer_to_peer: bool, nccl_shm: bool) -> dict[str, str]:
        return worker_environment(devices, env.local_rank, peer_to_peer, interface, nccl_shm) | own

    # A client knows one port, and learns the others from the roster.
    with socket.create_server((address, 0 if env.local_rank else arguments.port)) as listener:
        port, device = listener.getsockname()[1], devices[env.local_rank]
        entry = {"host": address, "port": port, "device": device, "machine": len(devices), "torch": torch.__version__}
        roster = Roster(env, secret, entry)
        print(f"Rank {env.rank} of {env.size} serves {device}, at {address}:{port}.", flush=True)
        Agent(env.rank, secret, roster, environment).serve(listener)


def _devices(wanted: str, count: int) -> tuple[str, ...]:
    devices = make_plan(ParallelConfig(wanted)).devices
    if devices[0] == "cpu":
        return ("cpu",) * count
    if len(devices) < count:
        raise InputError(f"torchrun started {count} processes for {len(devices)} GPU(s). Lower its --nproc-per-node.")
    return devices[:count]


def _address(given: str | None, env: TorchrunEnv) -> str:
    """This machine's address: by default, the one by which it reaches the rendezvous."""
    try:
        if given:
            return socket.gethostbyname(given)
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            # It only chooses a route, and sends nothing.
            probe.connect(env.store)
            address = probe.getsockname()[0]
    except OSError as error:
        raise InputError(f"{given or env.store[0]} has no IPv4 address here ({error}). Set --address.") from None
    if address.startswith("127.") and env.size > env.local_size:
        raise InputError(
            f"{env.store[0]} stands for loopback here, which the other machines cannot reach. Give this machine's "
            "address to --address, and to torchrun's --local-addr."
        )
    return address


def _interface(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if address in (each.address for each in addresses):
            return name
    raise InputError(f"No interface of this machine has the address {address}. Set --address to one that does.")
