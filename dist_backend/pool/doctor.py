"""The doctor: what the workers find on their devices and links, and what to change."""

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..errors import name_size
from ..planning.plan import Plan
from .link_settings import SHM_ADVICE, SMALL_SHM_BYTES
from .pool import Pool

_PACKAGES = (
    *("torch", "transformers", "diffusers", "comfy-kitchen", "safetensors"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "sageattention", "sageattn3", "yunchang"),
)
# About PCIe 3.0 x4. Below it, waiting on the link takes much of what another GPU adds.
_SLOW_LINK = 3e9


def versions(comfyui: Path | None) -> dict[str, str]:
    """`comfyui` is its folder."""
    found = {"Python": f"{platform.python_version()} on {platform.system()}", "CUDA": torch.version.cuda or "none"}
    file = comfyui and comfyui / "comfyui_version.py"
    version = re.search(r'__version__ = "(.+)"', file.read_text("utf-8")) if file and file.exists() else None
    found["ComfyUI"] = version[1] if version else "not found"
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def run_doctor(pool: Pool, plan: Plan) -> dict[str, Any]:
    """The report: each worker's description of itself under "workers", and what to change under "advice"."""
    workers = [worker | {"device": device} for device, worker in zip(plan.devices, pool.examine(plan), strict=True)]
    return {"workers": workers, "advice": advise(plan.devices, workers, pool.peer_to_peer, pool.weight_bytes())}


def advise(devices: tuple[str, ...], workers: list[dict[str, Any]], peer_to_peer: bool, own: int = 0) -> list[str]:
    """What the user should change. `own` is the bytes that the pool's own models take on each device."""
    if devices[0] == "cpu":
        return [
            "These workers run on the CPU, which suits only the demo and the tests. For real models, torch must see "
            "your GPUs: check the driver, that torch is a CUDA build, and CUDA_VISIBLE_DEVICES."
        ]
    advice = []
    if len(devices) == 1:
        advice.append("One GPU is no faster than the stock loader. If there are more, check CUDA_VISIBLE_DEVICES.")
    elif workers[0]["backend"] == "gloo":
        advice.append(
            "The GPUs talk over gloo, with no NCCL or shared memory. The log says why. Linux or WSL has NCCL."
        )
    elif workers[0]["backend"] == "nccl":
        room = min((each["free_shm"] for each in workers if each.get("free_shm") is not None), default=SMALL_SHM_BYTES)
        if room < SMALL_SHM_BYTES:
            advice.append(f"/dev/shm has only {room / 2**20:.0f} MB free, too little for NCCL. {SHM_ADVICE}")
    if not peer_to_peer:
        advice.append(
            "Peer-to-peer is broken here. Set NCCL_P2P_DISABLE=1 to start sooner, or turn off IOMMU and ACS to mend it."
        )
    if len({worker["name"] for worker in workers}) > 1:
        advice.append(
            "The GPUs differ. Tokens are shared by speed, but rows, layers and stages evenly: prefer Ulysses."
        )
    for rank, (device, worker) in enumerate(zip(devices, workers, strict=True)):
        if worker["free_bytes"] + own < 0.8 * worker["total_bytes"]:
            advice.append(f"{device} has only {name_size(worker['free_bytes'])} free. Close what else is using it.")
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
