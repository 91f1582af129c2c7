"""The recorded parity on GPUs over NCCL, with each installed kernel. One real GPU is enough: ranks then share it."""

from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention.candidates import CANDIDATES
from comfyui_parallel_dit.dist_backend.planning.config import LOSSY_KERNELS
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Job, ModelSpec, Pool
from comfyui_parallel_dit.dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from comfyui_parallel_dit.dist_backend.weights.formats import FORMATS
from comfyui_parallel_dit.dist_backend.weights.patches import Merge, Patch
from support import recordings
from support.cases import CASES, ONE_OF_EACH_FAMILY, SPLITS, TOLERANCE, distance
from support.loras import factors
from support.models import write_model
from support.quantised import GGUF, SAFETENSORS, write_quantised
from support.steps import run

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

KERNELS = [name for name in CANDIDATES if name != "torch_cpu"]
# Heads of 128, which every kernel takes.
WIDE_HEADS = ["wan_t2v", "wan21_i2v", "wan22_5b", "flux_dev", "flux_kontext", "flux_one_token"]


def error(pool, plan, model_file, case, dtype):
    recording = recordings.load(case)
    ours = recordings.replay(pool, ModelSpec.of(model_file(CASES[case].model), dtype), plan, recording)
    return distance(ours, recording["output"])


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("split", SPLITS)
def test_fp32_matches_the_stock_model(gpus, model_file, split, case):
    assert error(*gpus.running(split), model_file, case, torch.float32) < TOLERANCE


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize("axis", ["data", "tensor", "pipefusion"])
def test_the_other_axes_match_the_stock_model(gpus, model_file, axis, case):
    model, (pool, plan) = ModelSpec.of(model_file(CASES[case].model)), gpus.running(axis)
    inputs = recordings.inputs_of(pool, model, plan, recording := recordings.load(case))
    # With the same inputs twice, PipeFusion's stale keys are the true ones.
    for step in range(2):
        (ours,) = pool.call_each(model, plan, [Job(inputs, conditioning=case, step=step)])
        assert distance(ours, recording["output"]) < TOLERANCE
    pool.rest()


@pytest.mark.parametrize(("split", "fsdp"), [("ulysses2", 2), ("ulysses2_ring2", 2), ("ulysses2_ring2", 4)])
def test_fsdp_shards_over_nccl_and_so_does_hsdp(gpus, model_file, split, fsdp):
    pool, plan = gpus.running(split, fsdp=fsdp)
    assert error(pool, plan, model_file, "flux_dev", torch.float32) < TOLERANCE
    status = pool.status()
    assert (status["transport"], status["models"][-1]["fsdp"]) == ("nccl", fsdp)
    # The file is in bf16.
    assert status["models"][-1]["weight_bytes"] < 1.3 / fsdp * 2 * model_file("flux_dev").stat().st_size


def test_the_planner_measures_the_gpus_and_its_choice_is_exact(gpus, model_file):
    pool, plan = gpus.running("ulysses2", automatic=True)
    assert error(pool, plan, model_file, "wan_t2v", torch.float32) < TOLERANCE
    assert pool.status()["split"]["predicted_seconds"] > 0


@pytest.mark.sampled
@pytest.mark.parametrize("case", WIDE_HEADS)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_bf16_is_about_as_close_to_fp32_as_stocks(gpus, model_file, split, kernel, case):
    if (problem := gpus.kernels.get(kernel, "not for this GPU")) in ("not installed", "not for this GPU"):
        pytest.skip(f"{kernel} is {problem}")
    assert problem is None
    factor = 20 if kernel == "sage_3" else 4 if kernel in LOSSY_KERNELS else 1.5
    pool, plan = gpus.running(split, kernel=kernel)
    assert error(pool, plan, model_file, case, torch.bfloat16) < factor * recordings.load(case)["bf16_distance"]
    # Sage 1 and 3 have no log-sum-exp for a ring.
    assert kernel in pool.status()["workers"][0]["kernels"] or (kernel in LOSSY_KERNELS and "ring" in split)


@pytest.mark.sampled
@pytest.mark.parametrize("case", WIDE_HEADS)
@pytest.mark.parametrize("split", ["ulysses2", "ring2", "ulysses2_ring2"])
def test_the_workers_agree_on_the_kernel_for_the_attention_that_they_share(gpus, model_file, split, case):
    pool, plan = gpus.running(split)
    assert error(pool, plan, model_file, case, torch.bfloat16) < 1.5 * recordings.load(case)["bf16_distance"]
    workers = [each for each in pool.status()["workers"] if each["kernels"]]
    # Each attends to the prompt with its own tokens, whose number may be in another class of sizes.
    assert set.intersection(*({*each["kernels"]} for each in workers if each["name"] == workers[0]["name"]))


@pytest.mark.parametrize("kind", [*SAFETENSORS, *GGUF])
def test_each_format_unpacks_to_its_weights_wherever_they_are(gpus, tmp_path, kind):
    plain = write_model("flux_dev", tmp_path / "plain", write_quantised("flux_dev", kind, path := tmp_path / "packed"))
    (pool, plan), recording = gpus.running("ulysses2"), recordings.load("flux_dev")
    exact = recordings.replay(pool, ModelSpec.of(plain), plan, recording)
    for fsdp, offload in ((1, "none"), (2, "none"), (1, "sequential"), (2, "sequential")):
        placed = replace(plan, fsdp=fsdp, offload=offload)
        assert distance(recordings.replay(pool, ModelSpec.of(path), placed, recording), exact) < TOLERANCE


@pytest.mark.parametrize("kind", SAFETENSORS)
def test_each_fast_kernel_errs_about_as_much_as_rounding_the_weights_did(gpus, tmp_path, kind):
    write_quantised("flux_dev", kind, path := tmp_path / "packed")
    (pool, plan), recording = gpus.running("one_worker"), recordings.load("flux_dev")
    model = ModelSpec.of(path, torch.bfloat16)
    fast, unpacked = (recordings.replay(pool, replace(model, fast=each), plan, recording) for each in ((*FORMATS,), ()))
    assert distance(fast, recording["output"]) < 3 * distance(unpacked, recording["output"])


@pytest.mark.parametrize("kind", ["fp8", "int8_convrot", "mxfp8", "nvfp4"])
def test_a_lora_gives_about_the_same_kept_apart_and_merged(gpus, tmp_path, kind):
    plain = write_model("flux_dev", tmp_path / "plain", write_quantised("flux_dev", kind, path := tmp_path / "packed"))
    (pool, plan), inputs = gpus.running("ulysses2"), recordings.load("flux_dev")["inputs"]
    name = "double_blocks.0.img_mlp.0.weight"
    patch = Patch("lora", dict(zip(("up", "down"), factors(name, 1024, 256, 2.0), strict=True)))
    exact, without = (pool.call(ModelSpec.of(plain), plan, inputs, patches=each) for each in ({name: [patch]}, {}))
    apart, merged = (
        pool.call(ModelSpec.of(path), plan, inputs, patches={name: [replace(patch, merge=merge)]})
        for merge in (None, Merge(torch.float32, torch.float16, torch.float32, seed=1))
    )
    assert distance(apart, exact) < TOLERANCE < distance(merged, exact) < distance(without, exact) / 2


def test_a_bias_in_half_precision_selects_a_kernel_that_takes_one(gpus, model_file):
    pool, plan = gpus.running("ulysses2")
    assert (
        error(pool, plan, model_file, "ltx25_guides", torch.float16) < recordings.load("ltx25_guides")["bf16_distance"]
    )
    assert "torch_efficient" in pool.status()["workers"][0]["kernels"]


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize("backend", ["inductor", "cudagraphs"])
@pytest.mark.parametrize("split", ["one_worker", "ulysses2", "ring2"])
def test_compiled_and_replayed_blocks_match_plain_ones(gpus, model_file, split, backend, case):
    if gpus.are_virtual:
        pytest.skip("virtual GPUs run no compiled code and no CUDA graph")
    model, (pool, plan) = ModelSpec.of(model_file(CASES[case].model)), gpus.running(split)
    inputs = recordings.inputs_of(pool, model, plan, recordings.load(case))
    compiled, plain = (run(pool, model, each, inputs) for each in (replace(plan, compile=backend), plan))
    assert distance(compiled, plain) < TOLERANCE


@pytest.mark.parametrize("peer_to_peer", [True, False], ids=["ipc", "pinned"])
def test_shared_memory_between_gpus_matches_the_stock_model(gpus, model_file, monkeypatch, peer_to_peer):
    """It is what Windows uses. Unlike NCCL, it always lets ranks share a GPU."""
    monkeypatch.setenv(TRANSPORT_VARIABLE, "shared_memory")
    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int(not peer_to_peer)))
    two = gpus.devices(2)
    with Pool() as pool:
        for plan in (Plan(two, 2), Plan(two, ring=2), Plan(two, 2, fsdp=2), Plan(two, tensor=2), Plan(two, stages=2)):
            assert error(pool, plan, model_file, "flux_dev", torch.float32) < TOLERANCE
        assert (pool.status()["transport"], pool.peer_to_peer) == ("shared_memory", peer_to_peer)
