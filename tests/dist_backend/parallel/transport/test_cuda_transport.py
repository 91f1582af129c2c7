"""The shared-memory transport's two ways between GPUs, in one process, on a stand-in for CUDA's driver."""

import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from comfyui_parallel_dit.dist_backend.parallel.transport.connect import Endpoint
from comfyui_parallel_dit.dist_backend.parallel.transport.interface import LinkError
from comfyui_parallel_dit.dist_backend.utils import system
from support.comfy import REPOSITORY
from support.fake_cuda import stand_ins

DEVICES = [f"cuda:{rank}" for rank in range(3)]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """GPUs 0 and 1 reach each other. 0 reaches 2, but 2 does not reach 0."""
    header = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cuda.h"), None)
    if not (header and shutil.which("gcc")):
        pytest.skip("no gcc, or no CUDA build of torch to take cuda.h from")
    source, library = REPOSITORY / "tests/support/cuda_driver.c", tmp_path / "libcuda.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Werror", "-I", header.parent, source, "-o", library], check=True)
    monkeypatch.setattr(system, "cuda_driver_library", lambda: str(library))
    monkeypatch.setattr(
        torch.cuda, "can_device_access_peer", lambda a, b: (a.index, b.index) in ((0, 1), (1, 0), (0, 2))
    )
    with stand_ins():
        yield ctypes.CDLL(str(library))


def connect(peer_to_peer):
    ends = [Endpoint("shared_memory", rank, DEVICES, peer_to_peer, "") for rank in range(len(DEVICES))]
    return [end.connect([each.address for each in ends]) for end in ends]


@pytest.mark.parametrize(("peer_to_peer", "by_ipc"), [(True, 2), (False, 0)])
def test_pairs_that_reach_each_other_use_ipc_and_the_others_pinned_memory(driver, peer_to_peer, by_ipc):
    transports = connect(peer_to_peer)

    def all_to_all(groups, count):
        sent = [torch.arange(3 * count, dtype=torch.int32) * 3 + rank for rank in range(3)]
        arrived = [torch.zeros_like(each) for each in sent]
        works = [
            group.all_to_all(*pair, *[[count] * 3] * 2) for group, *pair in zip(groups, arrived, sent, strict=True)
        ]
        while any([each.progress() for each in transports]):  # noqa: C419
            pass
        for work in works:
            work.wait()
        assert torch.equal(torch.stack(arrived).view(3, 3, -1), torch.stack(sent).view(3, 3, -1).transpose(0, 1))

    all_to_all([each.world for each in transports], 5)
    # Each of the six messages is copied into a ring, and out of it.
    assert list((ctypes.c_int * 3).in_dll(driver, "copies")) == [2 * by_ipc, 6 - by_ipc, 6 - by_ipc]
    # Longer than a ring, in the other lane.
    all_to_all([each.split([[0, 1, 2]], is_for_weights=True) for each in transports], 9_000_001)


def test_a_driver_that_refuses_ipc_gives_the_error_that_the_pool_falls_back_on(driver):
    ctypes.c_int.in_dll(driver, "refuses_ipc").value = 1
    with pytest.raises(LinkError, match="cuIpcOpenMemHandle_v2 failed with CUDA_ERROR_NOT_SUPPORTED"):
        connect(peer_to_peer=True)
    assert len(connect(peer_to_peer=False)) == 3
