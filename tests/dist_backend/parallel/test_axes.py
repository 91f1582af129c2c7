"""The parallel axes together, on real workers. Tests with the same number of workers are next to each other."""

import itertools

import pytest

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import make_plan
from support.cases import AXES, TOLERANCE, distance
from support.tiny import TINY, Tiny, flux_inputs, wan_inputs


def plan_for(*axes, **more):
    settings = {name: value for axis in axes for name, value in AXES[axis].items()}
    return make_plan(ParallelConfig("cpu", **{"ulysses_degree": 1} | settings | more))


@pytest.mark.sampled
@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("fsdp", [1, 2])
@pytest.mark.parametrize("pair", list(itertools.combinations(AXES, 2)), ids="_".join)
def test_every_pair_of_axes_is_exact(pool, tiny, pair, fsdp, name):
    if pair == ("tensor", "pipefusion") and fsdp > 1:
        with pytest.raises(InputError, match=r"into 4 parts, which leaves 1 worker.* Set it to 1"):
            plan_for(*pair, fsdp_degree=fsdp)
    else:
        assert tiny(name).error(pool, plan_for(*pair, fsdp_degree=fsdp, num_pipeline_patch=3)) < TOLERANCE
        assert "PipeFusion" not in tiny(name).left_out(pool)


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
def test_data_groups_take_any_number_of_rows_and_none_idles(pool, wan, axes, batch, rows):
    (ours,), split = wan.run(pool, plan_for(*axes), inputs := wan_inputs(batch), drift=[0]), pool.status()["split"]
    assert split["rows"] == rows == 4 // (split["ring"] * split["ulysses"])
    assert distance(ours, wan.plain(inputs)) < TOLERANCE


@pytest.mark.parametrize("other", ["ulysses", "tensor", "pipefusion"])
def test_separate_jobs_of_different_shapes_run_side_by_side(pool, wan, other):
    model, plan = wan.on(pool), plan_for("data", other, fsdp_degree=2)
    inputs = [wan_inputs(batch, text=text) for batch, text in ((1, 5), (2, 9), (3, 2))]
    jobs, alone = list(map(model.job, inputs)), list(map(wan.plain, inputs))
    together = model.call_each(plan, jobs[:2])
    assert pool.status()["split"]["teams"] == 2
    assert distance(together + model.call_each(plan, jobs), alone[:2] + alone) < TOLERANCE
    model.end_run()


@pytest.mark.parametrize("name", TINY)
def test_tensor_parallel_with_heads_that_do_not_divide_or_are_too_few(pool, tiny, name):
    assert tiny(name).error(pool, plan_for(tensor_parallel_degree=4)) < TOLERANCE


@pytest.mark.parametrize(("heads", "width"), [(5, 32), (4, 64)])
def test_stale_keys_are_for_the_same_heads_from_the_first_call_on(pool, tmp_path, heads, width):
    """Until an attention has shown the heads' width, tensor parallel shares out the features in another way."""
    sizes = {"num_attention_heads": heads, "attention_head_dim": width, "caption_projection_dim": heads * width}
    plan = plan_for("tensor", "pipefusion", num_pipeline_patch=3)
    assert Tiny("sd3", tmp_path, **sizes).error(pool, plan) < TOLERANCE


@pytest.mark.parametrize("size", [(1, 1, 1), (7, 11, 5)])
def test_a_stage_for_each_block_and_more_patches_than_text_tokens(pool, flux, size):
    plan, inputs = plan_for(pipefusion_parallel_degree=4, num_pipeline_patch=9), flux_inputs(2, *size)
    assert distance(flux.run(pool, plan, inputs, drift=[0, 0]), [flux.plain(inputs)] * 2) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipefusion_parallel_degree": 4}, "is 4, but wan has only 2 block.*Set it to 2 or less"),
        (
            {"pipefusion_parallel_degree": 2, "ulysses_degree": 2, "attn_layer_num_for_pp": "20, 20"},
            "adds up to 40 blocks, but wan has 2. Set it to 1,1",
        ),
    ],
)
def test_stages_that_do_not_fit_the_model_are_refused_and_the_workers_kept(pool, wan, settings, message):
    with pytest.raises(InputError, match=message):
        wan.call(pool, plan_for(**settings))
    assert pool.status()["state"] == "idle"


@pytest.mark.parametrize("axis", ["tensor", "pipefusion"])
def test_each_worker_holds_only_its_part(pool, flux, axis):
    held = []
    for plan in (
        plan_for("ulysses", "ring"),
        plan_for("ulysses", axis, attn_layer_num_for_pp="1,3" * (axis != "tensor")),
    ):
        flux.run(pool, plan, drift=[0, 0])
        held.append(pool.status()["models"][-1]["weight_bytes"])
    # The last three of its four blocks have two thirds of the weights.
    assert held[1] / held[0] == pytest.approx(0.53 if axis == "tensor" else 0.67, abs=0.02)


@pytest.mark.rotating("more processes")
@pytest.mark.parametrize("name", ["wan", "flux"])
@pytest.mark.slow
def test_three_axes_and_sharding_on_eight_workers(pool, tiny, name):
    assert tiny(name).error(pool, plan_for("ulysses", "tensor", "pipefusion", fsdp_degree=2)) < TOLERANCE
