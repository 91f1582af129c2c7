"""The recorded parity on real GPUs over NCCL, with each installed kernel. One GPU is enough: ranks then share it."""

from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention.choice import LOSSY, Kernels, candidates
from comfyui_parallel_dit.dist_backend.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.errors import WorkerError
from comfyui_parallel_dit.dist_backend.plan import make_plan
from comfyui_parallel_dit.dist_backend.pool import Job, ModelSpec
from support import recordings
from support.cases import AXES, CASES, ONE_OF_EACH_FAMILY, SPLITS, TOLERANCE, distance
from support.models import write_model
from support.quantised import GGUF, SAFETENSORS, write_quantised
from support.steps import run

pytestmark = pytest.mark.gpu

KERNELS = ["torch_flash", "torch_cudnn", "torch_efficient", "flash_attn_2", "flash_attn_3", "sage"]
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
    device = torch.device("cuda:0")
    if kernel not in candidates(kernel, device, torch.bfloat16, biased=False):
        pytest.skip(f"{kernel} does not suit this GPU")
    problem = Kernels(device).problem(kernel, torch.bfloat16, 128)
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
    allowed = (4 if kernel in LOSSY else 1.5) * recordings.load(case)["bf16_distance"]
    assert error(pool, model_file, case, plan_for(split, kernel), torch.bfloat16) < allowed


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_bias_selects_a_kernel_that_takes_one(dtype):
    assert Kernels(torch.device("cuda:0")).problem("torch_efficient", dtype, 64, biased=True) is None


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize("backend", ["inductor", "cudagraphs"])
@pytest.mark.parametrize("split", ["one_worker", "ulysses2", "ring2"])
def test_compiled_and_replayed_blocks_match_plain_ones(pool, model_file, plan_for, split, backend, case):
    model, plan = ModelSpec.of(model_file(CASES[case].model)), plan_for(split)
    inputs = recordings.inputs_of(pool, model, plan, recordings.load(case))
    assert (
        distance(run(pool, model, replace(plan, compile=backend), inputs), run(pool, model, plan, inputs)) < TOLERANCE
    )
