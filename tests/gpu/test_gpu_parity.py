"""The recorded parity on real GPUs over NCCL, with each installed kernel. One GPU is enough: ranks then share it."""

from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention.candidates import CANDIDATES, suitable
from comfyui_parallel_dit.dist_backend.attention.choice import KernelSelector
from comfyui_parallel_dit.dist_backend.errors import WorkerError
from comfyui_parallel_dit.dist_backend.planning.config import LOSSY_KERNELS, ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan
from comfyui_parallel_dit.dist_backend.pool import Job, ModelSpec, Pool
from comfyui_parallel_dit.dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from comfyui_parallel_dit.dist_backend.weights.patches import Patch
from support import recordings
from support.cases import AXES, CASES, ONE_OF_EACH_FAMILY, SPLITS, TOLERANCE, distance
from support.loras import factors
from support.machine import GPU_TESTS_ON_CPU
from support.models import write_model
from support.quantised import GGUF, SAFETENSORS, write_quantised
from support.steps import run

pytestmark = pytest.mark.gpu

KERNELS = [name for name in CANDIDATES if name != "torch_cpu"]
FIRST = torch.device("cpu" if GPU_TESTS_ON_CPU else "cuda:0")
# Heads of 128, which every kernel takes.
WIDE_HEADS = ["wan_t2v", "wan21_i2v", "wan22_5b", "flux_dev", "flux_kontext", "flux_one_token"]


@pytest.fixture(scope="module", autouse=True)
def true_fp32():
    """The recordings were made in true fp32, and cuDNN would use TF32 for Wan's patch embedding."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before


@pytest.fixture(scope="module")
def plan_for(pool):
    refused = {}

    def plan_for(split, kernel="auto"):
        degrees, gpus = make_plan(ParallelConfig("cpu", **(SPLITS | AXES)[split])), torch.cuda.device_count()
        if GPU_TESTS_ON_CPU:
            return replace(degrees, kernel=kernel)
        devices = tuple(f"cuda:{rank % gpus}" for rank in range(len(degrees.devices)))
        plan = replace(degrees, devices=devices, kernel=kernel)
        if len(devices) > gpus and devices not in refused:
            try:
                pool.examine(plan)
                refused[devices] = False
            except WorkerError as error:
                if "Duplicate GPU" not in str(error) and "same GPU" not in str(error):
                    raise
                refused[devices] = True
        if refused.get(devices):
            pytest.skip("this NCCL does not allow several ranks on one GPU")
        return plan

    return plan_for


def require(kernel):
    if kernel not in suitable(FIRST, torch.bfloat16, is_biased=False):
        pytest.skip(f"{kernel} does not suit this GPU")
    problem = KernelSelector(FIRST).problem(kernel, torch.bfloat16, 128)
    if problem == "not installed":
        pytest.skip(f"{kernel} is not installed")
    assert problem is None


def error(pool, model_file, case, plan, dtype):
    recording = recordings.load(case)
    ours = recordings.replay(pool, ModelSpec.of(model_file(CASES[case].model), dtype), plan, recording)
    return distance(ours, recording["output"])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("split", SPLITS)
def test_fp32_matches_the_stock_model(pool, model_file, plan_for, split, case):
    assert error(pool, model_file, case, plan_for(split), torch.float32) < TOLERANCE


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize("axis", ["data", "tensor", "pipefusion"])
def test_the_other_axes_match_the_stock_model(pool, model_file, plan_for, axis, case):
    model, plan, recording = ModelSpec.of(model_file(CASES[case].model)), plan_for(axis), recordings.load(case)
    inputs = recordings.inputs_of(pool, model, plan, recording)
    # With the same inputs twice, PipeFusion's stale keys are the true ones.
    for step in range(2):
        (ours,) = pool.call_each(model, plan, [Job(inputs, conditioning=case, step=step)])
        assert distance(ours, recording["output"]) < TOLERANCE


def test_the_planner_measures_the_gpus_and_its_choice_is_exact(pool, model_file, plan_for):
    assert error(pool, model_file, "wan_t2v", replace(plan_for("ulysses2"), automatic=True), torch.float32) < TOLERANCE
    assert pool.status()["split"]["predicted_seconds"] > 0


@pytest.mark.parametrize("case", WIDE_HEADS)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("split", SPLITS)
def test_bf16_is_about_as_close_to_fp32_as_stocks(pool, model_file, plan_for, split, kernel, case):
    require(kernel)
    allowed = (20 if kernel == "sage_3" else 4 if kernel in LOSSY_KERNELS else 1.5) * recordings.load(case)[
        "bf16_distance"
    ]
    assert error(pool, model_file, case, plan_for(split, kernel), torch.bfloat16) < allowed
    # Sage 1 and 3 have no log-sum-exp for a ring.
    assert kernel in pool.status()["workers"][0]["kernels"] or (kernel in LOSSY_KERNELS and "ring" in split)


@pytest.mark.parametrize("case", WIDE_HEADS)
@pytest.mark.parametrize("split", SPLITS)
def test_the_workers_agree_on_the_kernels_that_they_timed(pool, model_file, plan_for, split, case):
    assert error(pool, model_file, case, plan_for(split), torch.bfloat16) < 1.5 * recordings.load(case)["bf16_distance"]
    workers = pool.status()["workers"]
    alike = [each["kernels"] for each in workers if each["name"] == workers[0]["name"] and each["kernels"]]
    assert alike and all(set(each) <= set(alike[0]) for each in alike)


@pytest.mark.parametrize("kind", [*SAFETENSORS, *GGUF])
def test_each_format_unpacks_to_its_weights_wherever_they_are(pool, plan_for, tmp_path, kind):
    plain = write_model("flux_dev", tmp_path / "plain", write_quantised("flux_dev", kind, tmp_path / "quantised"))
    plan, recording = plan_for("ulysses2"), recordings.load("flux_dev")
    exact = recordings.replay(pool, ModelSpec.of(plain), plan, recording)
    for fsdp, offload in ((1, "none"), (2, "none"), (1, "sequential"), (2, "sequential")):
        placed = replace(plan, fsdp=fsdp, offload=offload)
        assert (
            distance(recordings.replay(pool, ModelSpec.of(tmp_path / "quantised"), placed, recording), exact)
            < TOLERANCE
        )


@pytest.mark.parametrize("kind", SAFETENSORS)
def test_each_fast_kernel_errs_about_as_much_as_rounding_the_weights_did(pool, plan_for, tmp_path, kind):
    write_quantised("flux_dev", kind, path := tmp_path / "quantised")
    plan, recording = plan_for("one_worker"), recordings.load("flux_dev")
    fast, unpacked = (
        distance(
            recordings.replay(pool, ModelSpec.of(path, torch.bfloat16, fast), plan, recording), recording["output"]
        )
        for fast in (True, False)
    )
    assert fast < 3 * unpacked


@pytest.mark.parametrize("kind", ["fp8", "int8_convrot", "mxfp8", "nvfp4"])
def test_a_lora_gives_about_the_same_kept_apart_and_merged(pool, plan_for, tmp_path, kind):
    plain = write_model("flux_dev", tmp_path / "plain", write_quantised("flux_dev", kind, tmp_path / "quantised"))
    name, plan, inputs = "double_blocks.0.img_mlp.0.weight", plan_for("ulysses2"), recordings.load("flux_dev")["inputs"]
    lora = {name: [Patch("lora", dict(zip(("up", "down"), factors(name, 1024, 256, 2.0), strict=True)))]}
    exact, without = (pool.call(ModelSpec.of(plain), plan, inputs, patches=each) for each in (lora, {}))
    apart, merged = (
        pool.call(ModelSpec.of(tmp_path / "quantised"), replace(plan, merge_lora=merge), inputs, patches=lora)
        for merge in (False, True)
    )
    assert distance(apart, exact) < TOLERANCE < distance(merged, exact) < distance(without, exact) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_bias_selects_a_kernel_that_takes_one(dtype):
    assert KernelSelector(FIRST).problem(suitable(FIRST, dtype, is_biased=True)[0], dtype, 64, is_biased=True) is None


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize("backend", ["inductor", "cudagraphs"])
@pytest.mark.parametrize("split", ["one_worker", "ulysses2", "ring2"])
def test_compiled_and_replayed_blocks_match_plain_ones(pool, model_file, plan_for, split, backend, case):
    model, plan = ModelSpec.of(model_file(CASES[case].model)), plan_for(split)
    inputs = recordings.inputs_of(pool, model, plan, recordings.load(case))
    assert (
        distance(run(pool, model, replace(plan, compile=backend), inputs), run(pool, model, plan, inputs)) < TOLERANCE
    )


@pytest.mark.parametrize("peer_to_peer", [True, False], ids=["ipc", "pinned"])
def test_shared_memory_between_gpus_matches_the_stock_model(model_file, monkeypatch, peer_to_peer):
    """It is what Windows uses. Unlike NCCL, it always lets ranks share a GPU."""
    monkeypatch.setenv(TRANSPORT_VARIABLE, "shared_memory")
    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int(not peer_to_peer)))
    two = tuple("cpu" if GPU_TESTS_ON_CPU else f"cuda:{rank % torch.cuda.device_count()}" for rank in range(2))
    with Pool() as pool:
        for plan in (Plan(two, 2), Plan(two, ring=2), Plan(two, 2, fsdp=2), Plan(two, tensor=2), Plan(two, stages=2)):
            assert error(pool, model_file, "flux_dev", plan, torch.float32) < TOLERANCE
        assert (pool.status()["transport"], pool.peer_to_peer) == ("shared_memory", peer_to_peer)
