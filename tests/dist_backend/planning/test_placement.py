"""Choosing between whole, sharded and offloaded weights."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import MEMORY_VARIABLE, ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.placement import Footprint, Placement, TransferSpeeds, choose_placement
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan

GB = 10**9
WAN_14B = Footprint(fixed=GB // 10, movable=28 * GB, largest_unit=7 * GB // 10, unpacking=0, token=0)
FOUR = Plan(("cpu",) * 4, ulysses=4)
NVLINK, PCIE = TransferSpeeds(link=200e9, host=20e9), TransferSpeeds(link=6e9, host=12e9)


def test_a_model_that_fits_is_left_whole_and_nothing_is_measured():
    assert choose_placement(FOUR, WAN_14B, 30 * GB, lambda: 1 / 0) == Placement()


@pytest.mark.parametrize(
    ("room", "speeds", "chosen"),
    [
        (20 * GB, NVLINK, Placement(2)),
        (10 * GB, NVLINK, Placement(4)),
        (6 * GB, NVLINK, Placement(4, 0.55)),
        (20 * GB, PCIE, Placement(1, 0.65)),
    ],
)
def test_a_fast_link_shards_as_little_as_it_can_and_a_slow_one_offloads(room, speeds, chosen):
    assert choose_placement(FOUR, WAN_14B, room, lambda: speeds) == chosen


def test_what_the_user_asks_for_wins():
    assert choose_placement(replace(FOUR, fsdp=4), WAN_14B, 80 * GB, lambda: PCIE) == Placement(4)
    assert choose_placement(replace(FOUR, fsdp=2), WAN_14B, 10 * GB, lambda: NVLINK).shards == 2
    assert choose_placement(replace(FOUR, offload="sequential"), WAN_14B, 80 * GB, lambda: NVLINK) == Placement(1, 0)


@given(st.integers(1, 8), st.integers(2 * GB, 40 * GB), st.floats(1e8, 1e12), st.floats(1e8, 1e12))
def test_the_choice_always_fits(workers, room, link, host):
    chosen = choose_placement(Plan(("cpu",) * workers, workers), WAN_14B, room, lambda: TransferSpeeds(link, host))
    assert chosen.bytes_needed(WAN_14B) <= room
    assert workers % chosen.shards == 0


@pytest.mark.parametrize(("degrees", "workers"), [({"fsdp_degree": 4}, 4), ({"fsdp_degree": 3, "ring_degree": 2}, 6)])
def test_cpu_workers_are_as_many_as_sharding_needs(degrees, workers):
    assert len(make_plan(ParallelConfig("cpu", **degrees)).devices) == workers


def test_bad_settings_are_refused_with_ones_that_work(monkeypatch):
    with pytest.raises(InputError, match=r"fsdp_degree is 4.* the 6 worker.*one of 1,2,3,6"):
        make_plan(ParallelConfig(fsdp_degree=4), gpus=6)
    with pytest.raises(InputError, match=r"offload is 'disk'. Choose one of none, model, sequential"):
        ParallelConfig(offload="disk")
    monkeypatch.setenv(MEMORY_VARIABLE, "12GB")
    with pytest.raises(InputError, match=f"{MEMORY_VARIABLE} is '12GB'.*number of gigabytes"):
        make_plan(ParallelConfig("cpu"))
