"""Sharded and offloaded weights, on real workers."""

from dataclasses import replace

import psutil
import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import MEMORY_VARIABLE, ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan
from comfyui_parallel_dit.dist_backend.pool import ModelSpec, Pool
from support import recordings
from support.cases import CASES, ONE_OF_EACH_FAMILY, SPLITS, TOLERANCE, distance
from support.models import write_model
from support.quantised import write_quantised

pytestmark = pytest.mark.slow

TWO = Plan(("cpu",) * 2, ulysses=2)


def plan_for(split, **more):
    return make_plan(ParallelConfig("cpu", **SPLITS[split], **more))


def replay(pool, model, plan, case="flux_schnell"):
    return recordings.replay(pool, model, plan, recordings.load(case))


@pytest.mark.sampled
@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize(
    ("split", "fsdp", "offload"),
    [
        ("ulysses3", 3, "none"),
        ("ulysses2_ring2", 4, "none"),
        ("ulysses2_ring2", 2, "none"),
        ("cfg_ulysses2", 4, "sequential"),
        ("cfg_ring2", 2, "sequential"),
        ("cfg_ring2", 1, "sequential"),
    ],
)
def test_where_the_weights_are_changes_no_bit(pool, model_file, split, fsdp, offload, case):
    model = ModelSpec.of(model_file(CASES[case].model))
    ours = replay(pool, model, plan_for(split, fsdp_degree=fsdp, offload=offload), case)
    assert distance(ours, recordings.load(case)["output"]) < TOLERANCE
    assert distance(ours, replay(pool, model, plan_for(split), case)) == 0


@pytest.mark.parametrize("kind", ["nvfp4", "Q4_K"])
def test_each_worker_reads_keeps_and_sends_only_its_share_still_quantised(pool, model_file, tmp_path, kind):
    plan = plan_for("cfg_ring2", fsdp_degree=4)
    pool.load(ModelSpec.of(model_file("flux_schnell")), plan)
    # The first file makes the workers import what the format needs.
    for name in ("first", "measured"):
        write_quantised("flux_schnell", kind, path := tmp_path / name)
        workers = [psutil.Process(worker["pid"]) for worker in pool.status()["workers"]]
        before = [worker.io_counters().read_chars for worker in workers]
        pool.load(model := ModelSpec.of(path), plan)
        read = [worker.io_counters().read_chars - was for worker, was in zip(workers, before, strict=True)]
    # The layers outside the blocks are in fp32, and too small here to be worth sharding.
    whole = 1.8e6
    blocks, held = path.stat().st_size - whole, pool.status()["models"][-1]["weight_bytes"]
    assert blocks / 4 < held < blocks / 4 + whole + 1e5
    assert max(read) < held + 1.2e6
    replay(pool, model, plan)
    assert all(0.7 * blocks < worker["sent_bytes"] < 0.75 * blocks + 1e6 for worker in pool.status()["workers"])


def test_a_cancel_with_weights_on_their_way_keeps_the_workers_in_step(model_file):
    class Cancel(BaseException):
        pass

    polls = [None]

    def poll():
        if polls[0] is not None:
            polls[0] -= 1
            if polls[0] < 0:
                raise Cancel

    model, inputs = ModelSpec.of(model_file("flux_schnell")), recordings.load("flux_schnell")["inputs"]
    large = inputs | {"x": inputs["x"].repeat(1, 1, 10, 8)}
    with Pool(poll) as pool:
        for offload in ("none", "sequential"):
            plan = replace(TWO, fsdp=2, offload=offload)
            right = pool.call(model, plan, large)
            pids = [worker["pid"] for worker in pool.status()["workers"]]
            polls[0] = 1
            with pytest.raises(Cancel):
                pool.call(model, plan, large)
            polls[0] = None
            assert torch.equal(pool.call(model, plan, large), right)
            assert [worker["pid"] for worker in pool.status()["workers"]] == pids


@pytest.fixture(scope="module")
def small_devices():
    """Two workers with room for about two of the tiny Flux in fp32, and the room that they asked their parent for."""
    asked = []
    with pytest.MonkeyPatch.context() as patch, Pool(make_room=lambda *room: asked.append(room)) as pool:
        patch.setenv(MEMORY_VARIABLE, "0.066")
        pool.examine(TWO)
        patch.undo()
        yield pool, asked


@pytest.fixture
def fresh(small_devices, tmp_path):
    pool, asked = small_devices
    models = [ModelSpec.of(write_model("flux_schnell", tmp_path / name)) for name in "abc"]
    asked.clear()
    yield pool, asked, models
    for model in models:
        pool.unload(model)


def weights_held(pool):
    return {model["name"]: model["weight_bytes"] for model in pool.status()["models"]}


def on_device(pool):
    return [name for name, size in weights_held(pool).items() if size]


def test_the_least_recently_used_model_leaves_first(fresh):
    pool, asked, (a, b, c) = fresh
    results = []
    for model in (a, b, a, c):
        results.append(replay(pool, model, TWO))
        pool.rest()
    whole = weights_held(pool)["c"]
    assert weights_held(pool)["b"] < whole / 2 and weights_held(pool)["a"] == whole
    assert asked[0][0] == TWO.devices and asked[0][1] > whole > asked[2][1]
    assert torch.equal(replay(pool, b, TWO), results[0])
    held = weights_held(pool)
    assert held["a"] < whole / 2 and held["b"] == held["c"] == whole
    assert pool.vacate(held["a"] + whole) == held["a"] + whole
    assert on_device(pool) == ["b"]


def test_a_larger_picture_moves_weights_out_of_its_way_and_they_come_back(fresh):
    pool, _, (model, *_) = fresh
    inputs = recordings.load("flux_schnell")["inputs"]
    first = pool.call(model, TWO, inputs)
    whole = pool.status()["models"][0]["weight_bytes"]
    pool.call(model, TWO, inputs | {"x": inputs["x"].repeat(1, 1, 12, 13)})
    assert pool.status()["models"][0]["weight_bytes"] < 0.8 * whole
    pool.rest()
    assert torch.equal(pool.call(model, TWO, inputs), first)
    assert pool.status()["models"][0]["weight_bytes"] == whole


@pytest.mark.parametrize("fsdp", [1, 2])
def test_model_offload_empties_the_devices_after_each_run(fresh, fsdp):
    pool, _, (model, *_) = fresh
    plan = replace(TWO, fsdp=fsdp, offload="model")
    first = replay(pool, model, plan)
    assert on_device(pool) == ["a"]
    pool.rest()
    assert on_device(pool) == []
    assert torch.equal(replay(pool, model, plan), first)


def test_sequential_offload_keeps_no_block_and_notices_a_rewritten_file(fresh):
    pool, _, (model, *_) = fresh
    replay(pool, model, plan := replace(TWO, offload="sequential"))
    assert pool.status()["models"][0]["weight_bytes"] < 2e6
    write_model("flux_dev", model.path)
    with pytest.raises(InputError, match=r"^a changed on disk"):
        replay(pool, model, plan)
    assert pool.status()["state"] == "idle"
