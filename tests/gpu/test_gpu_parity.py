"""Parity with diffusers on GPUs over NCCL, with each installed kernel. One real GPU is enough: ranks then share it."""

from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention.candidates import CANDIDATES
from comfyui_parallel_dit.dist_backend.planning.config import LOSSY_KERNELS
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from support.cases import SPLITS, TOLERANCE, distance, rms_distance
from support.tiny import TINY, cast

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

KERNELS = [name for name in CANDIDATES if name != "torch_cpu"]
# Heads of 128, which every kernel takes.
WIDE_HEADS = ["wan", "flux"]


def in_bf16(model, pool, plan):
    """Our error in bf16, over that of diffusers in bf16."""
    ours = model.on(pool, torch.bfloat16).call(plan, cast(model.inputs, torch.bfloat16))
    model.on(pool, torch.bfloat16).end_run()
    return rms_distance(ours, model.expected) / rms_distance(model.plain(dtype=torch.bfloat16), model.expected)


@pytest.mark.sampled
@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("split", SPLITS)
def test_fp32_is_exact(gpus, tiny, split, name):
    assert tiny(name).error(*gpus.running(split)) < TOLERANCE


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("axis", ["data", "tensor", "pipefusion"])
def test_the_other_axes_are_exact(gpus, tiny, axis, name):
    assert tiny(name).error(*gpus.running(axis)) < TOLERANCE


@pytest.mark.parametrize("exchange", ["keys", "hidden", "recompute"])
def test_the_other_exchanges_are_exact(gpus, wan, exchange):
    assert wan.error(*gpus.running("ulysses2", exchange=exchange)) < TOLERANCE


@pytest.mark.parametrize(("split", "fsdp"), [("ulysses2", 2), ("ulysses2_ring2", 2), ("ulysses2_ring2", 4)])
@pytest.mark.parametrize("offload", ["none", "sequential"])
def test_fsdp_shards_over_nccl_and_so_does_hsdp(gpus, flux, split, fsdp, offload):
    pool, plan = gpus.running(split, fsdp=fsdp, offload=offload)
    assert flux.error(pool, plan) < TOLERANCE
    status = pool.status()
    assert (status["transport"], status["models"][-1]["fsdp"]) == ("nccl", fsdp)
    assert status["models"][-1]["weight_bytes"] < 1.3 / fsdp * flux.bytes


def test_the_planner_measures_the_gpus_and_its_choice_is_exact(gpus, wan):
    pool, plan = gpus.running("ulysses2", automatic=True)
    assert wan.error(pool, plan) < TOLERANCE
    assert pool.status()["split"]["predicted_seconds"] > 0


@pytest.mark.sampled
@pytest.mark.parametrize("name", WIDE_HEADS)
@pytest.mark.parametrize("split", [each for each in SPLITS if each not in ("one_worker", "cfg")])
@pytest.mark.parametrize("kernel", KERNELS)
def test_bf16_is_about_as_close_to_fp32_as_diffusers(gpus, tiny, split, kernel, name):
    if (problem := gpus.kernels.get(kernel, "not for this GPU")) in ("not installed", "not for this GPU"):
        pytest.skip(f"{kernel} is {problem}")
    assert problem is None
    pool, plan = gpus.running(split, kernel=kernel)
    assert in_bf16(tiny(name), pool, plan) < (20 if kernel == "sage_3" else 4 if kernel in LOSSY_KERNELS else 1.5)
    # Sage 1 and 3 have no log-sum-exp for a ring.
    assert kernel in pool.status()["workers"][0]["kernels"] or (kernel in LOSSY_KERNELS and "ring" in split)


@pytest.mark.sampled
@pytest.mark.parametrize("name", WIDE_HEADS)
@pytest.mark.parametrize("split", ["ulysses2", "ring2", "ulysses2_ring2"])
def test_the_workers_agree_on_the_kernel_for_the_attention_that_they_share(gpus, tiny, split, name):
    pool, plan = gpus.running(split)
    assert in_bf16(tiny(name), pool, plan) < 1.5
    workers = [each for each in pool.status()["workers"] if each["kernels"]]
    # Each attends to the prompt with its own tokens, whose number may be in another class of sizes.
    assert set.intersection(*({*each["kernels"]} for each in workers if each["name"] == workers[0]["name"]))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("backend", ["inductor", "cudagraphs"])
@pytest.mark.parametrize("split", ["one_worker", "ulysses2", "ring2"])
def test_compiled_and_replayed_blocks_match_plain_ones(gpus, tiny, split, backend, name):
    if gpus.are_virtual:
        pytest.skip("virtual GPUs run no compiled code and no CUDA graph")
    pool, plan = gpus.running(split)
    compiled, plain = (tiny(name).run(pool, each) for each in (replace(plan, compile=backend), plan))
    assert distance(compiled, plain) < TOLERANCE


@pytest.mark.parametrize("peer_to_peer", [True, False], ids=["ipc", "pinned"])
def test_shared_memory_between_gpus_is_exact(gpus, flux, monkeypatch, peer_to_peer):
    """It is what Windows uses. Unlike NCCL, it always lets ranks share a GPU."""
    monkeypatch.setenv(TRANSPORT_VARIABLE, "shared_memory")
    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int(not peer_to_peer)))
    two = gpus.devices(2)
    with Pool() as pool:
        for plan in (Plan(two, 2), Plan(two, ring=2), Plan(two, 2, fsdp=2), Plan(two, tensor=2), Plan(two, stages=2)):
            assert flux.error(pool, plan) < TOLERANCE
        assert (pool.status()["transport"], pool.peer_to_peer) == ("shared_memory", peer_to_peer)
