"""The parallel axes together, on real workers. Tests with the same number of workers are next to each other."""

import itertools

import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import make_plan
from comfyui_parallel_dit.dist_backend.pool import Job, ModelSpec
from support import recordings
from support.cases import AXES, CASES, ONE_OF_EACH_FAMILY, TOLERANCE, distance
from support.models import seeded


def plan_for(*axes, **more):
    settings = {name: value for axis in axes for name, value in AXES[axis].items()}
    return make_plan(ParallelConfig("cpu", **{"ulysses_degree": 1} | settings | more))


def check(pool, model_file, case, plan):
    """Two steps with the same inputs. PipeFusion's second reads stale keys, which are then the true ones."""
    model, recording = ModelSpec.of(model_file(CASES[case].model)), recordings.load(case)
    inputs = recordings.inputs_of(pool, model, plan, recording)
    for step in range(1 + (plan.stages > 1)):
        (ours,) = pool.call_each(model, plan, [Job(inputs, conditioning="prompt", step=step)])
        assert distance(ours, recording["output"]) < TOLERANCE
    pool.rest()


@pytest.mark.sampled
@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize("fsdp", [1, 2])
@pytest.mark.parametrize("pair", list(itertools.combinations(AXES, 2)), ids="_".join)
def test_every_pair_of_axes_matches_the_stock_model(pool, model_file, pair, fsdp, case):
    if pair == ("tensor", "pipefusion") and fsdp > 1:
        with pytest.raises(
            InputError, match=r"the 1 worker.* hold the same one of the model's 4 parts. Set it to one of 1"
        ):
            plan_for(*pair, fsdp_degree=fsdp)
    else:
        check(pool, model_file, case, plan_for(*pair, fsdp_degree=fsdp, num_pipeline_patch=3))


def rows_of(batch, text_tokens=5):
    return {
        "x": seeded(f"x{batch}", batch, 16, 3, 5, 6),
        "timestep": torch.linspace(100, 900, batch),
        "context": seeded(f"text{batch}", batch, text_tokens, 4096),
    }


@pytest.mark.parametrize(
    ("axes", "batch", "rows"),
    [
        (("data", "cfg"), 4, 4),
        (("data", "cfg"), 6, 4),
        (("data", "cfg"), 3, 2),
        (("data", "ring"), 5, 2),
        (("data", "ring"), 1, 1),
    ],
)
def test_data_groups_take_any_number_of_rows_and_none_idles(pool, model_file, axes, batch, rows):
    model, inputs = ModelSpec.of(model_file("wan_t2v")), rows_of(batch)
    ours, status = pool.call(model, plan_for(*axes), inputs), pool.status()
    assert status["split"]["rows"] == rows == 4 // (status["split"]["ring"] * status["split"]["ulysses"])
    assert distance(ours, pool.call(model, plan_for(ulysses_degree=4), inputs)) < TOLERANCE


@pytest.mark.parametrize("other", ["ulysses", "tensor", "pipefusion"])
def test_separate_jobs_of_different_shapes_run_side_by_side(pool, model_file, other):
    model, plan = ModelSpec.of(model_file("wan_t2v")), plan_for("data", other, fsdp_degree=2)
    jobs = [Job(rows_of(batch, text_tokens)) for batch, text_tokens in ((1, 5), (2, 9), (3, 2))]
    together = pool.call_each(model, plan, jobs[:2])
    assert pool.status()["split"]["teams"] == 2
    alone = [pool.call(model, plan, job.inputs) for job in jobs]
    assert distance(together + pool.call_each(model, plan, jobs), alone[:2] + alone) < TOLERANCE


@pytest.mark.parametrize(
    "case", [*ONE_OF_EACH_FAMILY, "wan22_5b", "minimax_unpruned_references", "ltx23_silent_with_text_mask"]
)
def test_tensor_parallel_with_heads_that_do_not_divide_or_are_too_few(pool, model_file, case):
    check(pool, model_file, case, plan_for(tensor_parallel_degree=4))


@pytest.mark.parametrize("case", ["flux_one_token", "flux_dev"])
def test_a_stage_for_each_block_and_more_patches_than_text_tokens(pool, model_file, case):
    check(pool, model_file, case, plan_for(pipefusion_parallel_degree=4, num_pipeline_patch=9))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipefusion_parallel_degree": 4}, "is 4, but wan_t2v.safetensors has only 2 block.*Set it to 2 or less"),
        (
            {"pipefusion_parallel_degree": 2, "ulysses_degree": 2, "attn_layer_num_for_pp": "20, 20"},
            "adds up to 40 blocks, but wan_t2v.safetensors has 2. Set it to 1,1",
        ),
    ],
)
def test_stages_that_do_not_fit_the_model_are_refused_and_the_workers_kept(pool, model_file, settings, message):
    with pytest.raises(InputError, match=message):
        pool.load(ModelSpec.of(model_file("wan_t2v")), plan_for(**settings))
    assert pool.status()["state"] == "idle"


@pytest.mark.parametrize("axis", ["tensor", "pipefusion"])
def test_each_worker_holds_only_its_part(pool, model_file, axis):
    model, held = ModelSpec.of(model_file("flux_schnell")), []
    for plan in (
        plan_for("ulysses", "ring"),
        plan_for("ulysses", axis, attn_layer_num_for_pp="1,3" * (axis != "tensor")),
    ):
        pool.load(model, plan)
        held.append(pool.status()["models"][-1]["weight_bytes"])
    # The last three of its four blocks have two thirds of the weights.
    assert held[1] / held[0] == pytest.approx(0.53 if axis == "tensor" else 0.67, abs=0.02)


@pytest.mark.rotating("more processes")
@pytest.mark.parametrize("case", ["wan21_i2v", "flux_kontext"])
@pytest.mark.slow
def test_three_axes_and_sharding_on_eight_workers(pool, model_file, case):
    check(pool, model_file, case, plan_for("ulysses", "tensor", "pipefusion", fsdp_degree=2))
