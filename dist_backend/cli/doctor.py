"""`parallel-dit doctor`."""

import platform
from argparse import Namespace
from importlib import metadata
from typing import Any

import torch

from ..config import ParallelConfig
from ..plan import make_plan
from ..pool import Pool
from .table import megabytes, print_table

_PACKAGES = ("torch", "diffusers", "safetensors", "flash-attn", "flash-attn-3", "sageattention")
# About PCIe 3.0 x4. Below it, waiting on the link takes much of what another GPU adds.
_SLOW_LINK = 3e9


def run(arguments: Namespace) -> int:
    print(f"Python {platform.python_version()} on {platform.system()}, CUDA {torch.version.cuda or 'none'}")
    print_table(*((name, _version(name)) for name in _PACKAGES))
    plan = make_plan(ParallelConfig(arguments.devices))
    print(f"\nStarting {len(plan.devices)} worker(s)...", flush=True)
    with Pool() as pool:
        workers = pool.examine(plan)
    for rank, (device, worker) in enumerate(zip(plan.devices, workers, strict=True)):
        free = "" if worker["free_bytes"] is None else f", {megabytes(worker['free_bytes'])} free"
        print(f"\nRank {rank} ({device}): {worker['name']}, {megabytes(worker['total_bytes'])} of memory{free}")
        for kernel, problem in worker["kernels"].items():
            print(f"  kernel {kernel}: {problem or 'works'}")
    if len(workers) > 1:
        print(f"\nMeasured bandwidth over {workers[0]['backend']} in GB/s, each way at once")
        print_table(
            ("", *(f"to {rank}" for rank in range(len(workers)))),
            *(
                (f"from {rank}", *("-" if speed is None else f"{speed / 1e9:.2f}" for speed in worker["bandwidth"]))
                for rank, worker in enumerate(workers)
            ),
        )
    print("\nWhat to change")
    for line in advise(plan.devices, workers, pool.peer_to_peer) or ["Nothing."]:
        print(f"  {line}")
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def advise(devices: tuple[str, ...], workers: list[dict[str, Any]], peer_to_peer: bool) -> list[str]:
    if devices[0] == "cpu":
        return [
            "These workers run on the CPU, which suits only the demo and the tests. For real models, torch must see "
            "your GPUs: check the driver, that torch is a CUDA build, and CUDA_VISIBLE_DEVICES."
        ]
    advice = []
    if len(devices) == 1:
        advice.append("One GPU is no faster than the stock loader. If there are more, check CUDA_VISIBLE_DEVICES.")
    elif workers[0]["backend"] != "nccl":
        advice.append("This torch has no NCCL, so the GPUs talk through host memory. Run on Linux or WSL for speed.")
    if not peer_to_peer:
        advice.append(
            "Peer-to-peer is broken here. Set NCCL_P2P_DISABLE=1 to start sooner, or turn off IOMMU and ACS to mend it."
        )
    if len({worker["name"] for worker in workers}) > 1:
        advice.append(
            "The GPUs differ. Tokens are shared by speed, but rows, layers and stages evenly: prefer Ulysses."
        )
    for rank, (device, worker) in enumerate(zip(devices, workers, strict=True)):
        if worker["free_bytes"] < 0.8 * worker["total_bytes"]:
            advice.append(f"{device} has only {megabytes(worker['free_bytes'])} free. Close what else is using it.")
        for kernel, problem in worker["kernels"].items():
            if problem not in (None, "not installed") and not kernel.startswith("torch"):
                advice.append(f"{kernel} fails on {device} and will be skipped. Install a build for this torch.")
        for other, speed in enumerate(worker["bandwidth"]):
            if other > rank and speed < _SLOW_LINK:
                advice.append(
                    f"The link between {device} and {devices[other]} is slow ({speed / 1e9:.1f} GB/s). Use a wider "
                    "PCIe slot, or turn on use_cfg_parallel, which hardly uses the link."
                )
    return advice
