"""Sharded and offloaded weights, on real workers."""

from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import UnsupportedError
from comfyui_parallel_dit.dist_backend.planning.config import MEMORY_VARIABLE, ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.host_memory import HostMemory
from support.cases import SPLITS, TOLERANCE, distance
from support.tiny import TINY, Tiny, flux_inputs

pytestmark = pytest.mark.slow

TWO = Plan(("cpu",) * 2, ulysses=2)


def plan_for(split, **more):
    return make_plan(ParallelConfig("cpu", **SPLITS[split], **more))


@pytest.mark.sampled
@pytest.mark.parametrize("name", TINY)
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
def test_where_the_weights_are_changes_no_bit(pool, tiny, split, fsdp, offload, name):
    ours = tiny(name).run(pool, plan_for(split, fsdp_degree=fsdp, offload=offload), drift=[0, 0])
    assert distance(ours, [tiny(name).expected] * 2) < TOLERANCE
    assert distance(ours, tiny(name).run(pool, plan_for(split), drift=[0, 0])) == 0


def test_each_worker_keeps_and_sends_only_its_share(pool, flux):
    flux.run(pool, plan_for("cfg_ring2", fsdp_degree=4), drift=[0, 0])
    # The layers outside the blocks are whole on each.
    whole = 1.8e6
    blocks, status = flux.bytes - whole, pool.status()
    assert blocks / 4 < status["models"][-1]["weight_bytes"] < blocks / 4 + whole + 1e5
    assert all(0.7 * blocks < worker["sent_bytes"] < 0.75 * blocks + 1e6 for worker in status["workers"])


def test_a_cancel_with_weights_on_their_way_keeps_the_workers_in_step(flux):
    class Cancel(BaseException):
        pass

    polls = [None]

    def poll():
        if polls[0] is not None:
            polls[0] -= 1
            if polls[0] < 0:
                raise Cancel

    large = flux_inputs(2, 40, 40)
    with Pool(poll) as pool:
        for offload in ("none", "sequential"):
            plan = replace(TWO, fsdp=2, offload=offload)
            right = flux.call(pool, plan, large)
            pids = [worker["pid"] for worker in pool.status()["workers"]]
            polls[0] = 1
            with pytest.raises(Cancel):
                flux.call(pool, plan, large)
            polls[0] = None
            assert torch.equal(flux.call(pool, plan, large), right)
            assert [worker["pid"] for worker in pool.status()["workers"]] == pids


@pytest.fixture(scope="module")
def small_devices():
    """Two workers with room for about two of the tiny Flux in fp32, and the room that they asked their parent for."""
    asked = []
    (host := HostMemory()).make_room = lambda devices, wanted, spares_neighbours: asked.append((devices, wanted))
    with pytest.MonkeyPatch.context() as patch, Pool(host=host) as pool:
        patch.setenv(MEMORY_VARIABLE, "0.066")
        pool.examine(TWO)
        patch.undo()
        yield pool, asked


@pytest.fixture
def fresh(small_devices, tmp_path):
    pool, asked = small_devices
    models = [Tiny("flux", tmp_path / name) for name in "abc"]
    asked.clear()
    yield pool, asked, models
    for model in models:
        model.on(pool).client.unload()


def weights_held(pool):
    return {model["name"]: model["weight_bytes"] for model in pool.status()["models"]}


def on_device(pool):
    return [name for name, size in weights_held(pool).items() if size]


def test_the_least_recently_used_model_leaves_first(fresh):
    pool, asked, (a, b, c) = fresh
    results = []
    for model in (a, b, a, c):
        results += model.run(pool, TWO, drift=[0])
    whole = weights_held(pool)["c"]
    assert weights_held(pool)["b"] < whole / 2 and weights_held(pool)["a"] == whole
    assert asked[0][0] == TWO.devices and asked[0][1] > whole > asked[2][1]
    assert torch.equal(b.call(pool, TWO), results[0])
    held = weights_held(pool)
    assert held["a"] < whole / 2 and held["b"] == held["c"] == whole
    assert pool.vacate(held["a"] + whole) == held["a"] + whole
    assert on_device(pool) == ["b"]


def test_a_larger_picture_moves_weights_out_of_its_way_and_they_come_back(fresh):
    pool, _, (model, *_) = fresh
    first = model.call(pool, TWO)
    whole = pool.status()["models"][0]["weight_bytes"]
    model.run(pool, TWO, flux_inputs(2, 1, 2600), drift=[0])
    assert pool.status()["models"][0]["weight_bytes"] < 0.8 * whole
    assert torch.equal(model.call(pool, TWO), first)
    assert pool.status()["models"][0]["weight_bytes"] == whole


@pytest.mark.parametrize("fsdp", [1, 2])
def test_model_offload_empties_the_devices_after_each_run(fresh, fsdp):
    pool, _, (model, *_) = fresh
    plan = replace(TWO, fsdp=fsdp, offload="model")
    first = model.call(pool, plan)
    assert on_device(pool) == ["a"]
    pool.rest()
    assert on_device(pool) == []
    assert torch.equal(model.call(pool, plan), first)


def test_sequential_offload_keeps_no_block_and_notices_a_rewritten_file(fresh):
    pool, _, (model, *_) = fresh
    model.call(pool, plan := replace(TWO, offload="sequential"))
    assert pool.status()["models"][0]["weight_bytes"] < 2e6
    Tiny("flux", model.folder, "retrained")
    with pytest.raises(UnsupportedError, match="changed on disk"):
        model.call(pool, plan)
    assert pool.status()["state"] == "idle"
