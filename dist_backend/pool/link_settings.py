"""Which transport joins the workers, and what to try next when it fails its test."""

import os
from dataclasses import dataclass, replace

import torch.distributed as dist

from ..errors import InputError
from ..planning.plan import Plan
from ..utils import system

TRANSPORT_VARIABLE = "PARALLEL_DIT_TRANSPORT"
TRANSPORTS = ("nccl", "shared_memory", "gloo")
# NCCL takes some tens of megabytes for each connection of each group. Docker's default is 64 MB.
SMALL_SHM_BYTES = 2**30
SHM_ADVICE = "In Docker, start the container with --shm-size=8g or --ipc=host."


@dataclass(frozen=True)
class LinkSettings:
    transport: str
    peer_to_peer: bool = True
    # Whether NCCL may pass data through files in /dev/shm.
    nccl_shm: bool = True


def first_choice(plan: Plan) -> LinkSettings:
    on_gpu = plan.devices[0] != "cpu"
    # A pool's machines need not have the client's torch or system, and their workers say if they lack a backend.
    possible = {
        "nccl": on_gpu and (bool(plan.machines) or (dist.is_available() and dist.is_nccl_available())),
        "shared_memory": not plan.machines and system.can_share_memory(),
        "gloo": True,
    }
    usable = [name for name in TRANSPORTS if possible[name]]
    wanted = os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or "auto"
    if wanted not in ("auto", *usable):
        raise InputError(
            f"{TRANSPORT_VARIABLE} is {wanted!r:.40}, which these workers cannot use. "
            f"Set it to {' or '.join(usable)}, or unset it."
        )
    return LinkSettings(usable[0] if wanted == "auto" else wanted, os.environ.get("NCCL_P2P_DISABLE") != "1")


def without_shm(failed: LinkSettings, free_shm: int | None) -> tuple[LinkSettings, str] | None:
    """As `fallback`, but only if too little room in /dev/shm may have been the cause."""
    if failed.transport == "shared_memory" or not failed.nccl_shm or free_shm is None or free_shm >= SMALL_SHM_BYTES:
        return None
    why = f"without /dev/shm, which has only {free_shm / 2**20:.0f} MB free. That is slower. {SHM_ADVICE}"
    return replace(failed, nccl_shm=False), why


def fallback(failed: LinkSettings, on_gpu: bool, free_shm: int | None) -> tuple[LinkSettings, str] | None:
    """The settings to try next, with the end of a sentence that says how they differ. None if there are no more."""
    if found := without_shm(failed, free_shm):
        return found
    if failed.peer_to_peer and (on_gpu or failed.transport != "shared_memory"):
        why = (
            "without peer-to-peer, which many consumer boards get wrong. "
            "Set NCCL_P2P_DISABLE=1 to skip this wait next time."
        )
        return replace(failed, peer_to_peer=False), why
    if failed.transport == "shared_memory" and dist.is_available() and dist.is_gloo_available():
        why = f"with gloo, which is much slower than shared memory. Set {TRANSPORT_VARIABLE}=gloo to skip this wait."
        return replace(failed, transport="gloo", peer_to_peer=False), why
    return None
