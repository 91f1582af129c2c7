"""Making room on one device, and bringing back only what left."""

from dataclasses import replace

import psutil
import pytest
import torch

from comfyui_parallel_dit.dist_backend.planning.encoder import GpuRoom, freest_gpu
from comfyui_parallel_dit.dist_backend.planning.plan import Plan

TWO = Plan(("cpu",) * 2, 2)
GB = 2**30


def held(pool):
    return [worker["weight_bytes"] for worker in pool.status()["workers"]]


def bytes_read(pool):
    return [psutil.Process(worker["pid"]).io_counters().read_chars for worker in pool.status()["workers"]]


@pytest.mark.parametrize("wanted", [3e6, 1e12], ids=["some", "all"])
@pytest.mark.parametrize("plan", [TWO, replace(TWO, fsdp=2), replace(TWO, ulysses=1, tensor=2)], ids=str)
def test_one_worker_gives_up_only_what_is_wanted_and_reads_only_that_again(pool, flux, plan, wanted):
    (first,) = flux.run(pool, plan, drift=[0])
    whole = held(pool)
    freed = pool.vacate(wanted, ranks=[1])
    assert held(pool) == [whole[0], whole[1] - freed]
    assert freed == whole[1] if wanted > whole[1] else wanted <= freed < whole[1] / 2
    before = bytes_read(pool)
    assert torch.equal(flux.run(pool, plan, drift=[0])[0], first)
    read = [now - was for now, was in zip(bytes_read(pool), before, strict=True)]
    # The request itself is read too. A layer is read whole at the edge of a shard, and to be cut.
    assert read[0] < 2e5 and 0.9 * freed < read[1] < 1.1 * freed * plan.tensor + 5e5
    assert held(pool) == whole
    flux.on(pool).client.unload()


def test_a_device_with_no_worker_has_no_rank_and_no_weights(pool, flux):
    flux.call(pool, TWO)
    assert (pool.ranks_on("cpu"), pool.ranks_on("cuda:0")) == ([0, 1], [])
    assert pool.vacate(1e12, pool.ranks_on("cuda:0")) == pool.weight_bytes("cuda:0") == 0 < pool.weight_bytes("cpu")


@pytest.mark.parametrize(
    ("sizes", "workers", "main", "chosen"),
    [
        ((24, 24), (0, 1), 0, 1),
        ((24, 24), (0, 1), 1, 0),
        ((32, 24), (0, 1), 0, 0),
        ((24, 24, 12), (0, 1), 0, 2),
        ((24, 24, 8), (0, 1), 0, 1),
        ((12, 24, 24), (1, 2), 0, 0),
    ],
)
def test_a_text_encoder_of_ten_gb_goes_where_it_displaces_the_least(sizes, workers, main, chosen):
    rooms = [GpuRoom(size * GB, number in workers) for number, size in enumerate(sizes)]
    assert freest_gpu(rooms, 10 * GB, main) == chosen
