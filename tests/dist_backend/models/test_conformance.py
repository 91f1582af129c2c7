"""What every family gets by being registered, against what the stock model returned. Needs no ComfyUI."""

import shutil

import pytest
import torch

from comfyui_parallel_dit.dist_backend.models.families import all_families
from comfyui_parallel_dit.dist_backend.planning.approximations import Approximations, AttentionMethod
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Job, ModelSpec
from support import recordings
from support.cases import CASES, CONFORMANCE, TOLERANCE, distance
from support.steps import run

FAMILIES = [family.name for family in all_families()]
TWO = ("cpu",) * 2
PLANS = {
    "ulysses": Plan(TWO, 2),
    "ring": Plan(TWO, ring=2),
    **{name: Plan(TWO, 2, exchange=name) for name in ("keys", "hidden", "recompute")},
    "cfg": Plan(TWO, cfg=2),
    "sharded": Plan(TWO, 2, fsdp=2),
    "tensor": Plan(TWO, tensor=2),
    "pipefusion": Plan(TWO, stages=2, patches=3),
}


def recorded(pool, model_file, case, plan):
    model, recording = ModelSpec.of(model_file(CASES[case].model)), recordings.load(case)
    return model, recordings.inputs_of(pool, model, plan, recording), recording["output"]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_axis_matches_the_stock_model(pool, model_file, family, plan):
    """PipeFusion's second step reads stale keys, which with the same inputs are the true ones."""
    model, inputs, expected = recorded(pool, model_file, CONFORMANCE[family], PLANS[plan])
    for step in range(1 + (plan == "pipefusion")):
        (ours,) = pool.call_each(model, PLANS[plan], [Job(inputs, conditioning="prompt", step=step)])
        assert distance(ours, expected) < TOLERANCE
    pool.rest()


@pytest.mark.parametrize("case", [each for each in CASES if each not in CONFORMANCE.values()])
def test_every_other_variant_matches_the_stock_model(pool, model_file, case):
    model, inputs, expected = recorded(pool, model_file, case, PLANS["ulysses"])
    assert distance(pool.call(model, PLANS["ulysses"], inputs), expected) < TOLERANCE
    pool.rest()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lossy_methods_lose_nothing_where_nothing_changes(pool, model_file, family):
    model, inputs, expected = recorded(pool, model_file, CONFORMANCE[family], PLANS["ulysses"])
    expected = [expected] if torch.is_tensor(expected) else expected
    residual, window = ([method] * 16 for method in (int(AttentionMethod.KEEP_RESIDUAL), int(AttentionMethod.WINDOW)))
    for steps in (
        [Approximations(first_block=0.1)] * 2,
        [Approximations(broadcast=(2, 2))] * 2,
        [Approximations(window=4, methods=residual), Approximations(window=4, methods=window)],
    ):
        ours = run(pool, model, PLANS["ulysses"], inputs, steps.__getitem__, [0, 0])
        assert distance(ours, expected * 2) < TOLERANCE


def compiled_distance(pool, model_file, family, backend):
    """The second step is the first that a graph's buffers serve."""
    model, inputs, expected = recorded(pool, model_file, CONFORMANCE[family], PLANS["ulysses"])
    expected = [expected] if torch.is_tensor(expected) else expected
    return distance(run(pool, model, Plan(TWO, 2, compile=backend), inputs, drift=[0, 0]), expected * 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_under_cudagraphs_match_the_stock_model(pool, model_file, family):
    assert compiled_distance(pool, model_file, family, "cudagraphs") < TOLERANCE


@pytest.mark.rotating("families under Inductor")
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_under_inductor_match_the_stock_model(pool, model_file, family):
    assert compiled_distance(pool, model_file, family, "inductor") < TOLERANCE


def test_an_entry_point_takes_nothing_from_what_a_forward_kept(pool, model_file):
    for _ in range(2):
        model, inputs, expected = recorded(pool, model_file, "ltx25_guides", PLANS["ulysses"])
        assert distance(pool.call(model, PLANS["ulysses"], inputs), expected) < TOLERANCE
