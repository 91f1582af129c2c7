"""Shares that follow the workers' speeds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.planning.cost import ComputeRates, Rates, Split
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool.balance import LoadBalancer
from comfyui_parallel_dit.dist_backend.utils.shares import shares

TWO, SPLIT = Plan(("cuda:0", "cuda:1"), 2), Split(ulysses=2)


@pytest.fixture
def even_shares():
    """These times are made up, so they do count."""


def after(calls, plan=TWO, split=SPLIT):
    """The speeds that are used once the ranks have had these true ones, call by call."""
    balance = LoadBalancer()
    for true in calls:
        used = balance.speeds(plan, split)
        seconds = [(used[rank % len(used)] if used else 1) / speed for rank, speed in enumerate(true)]
        balance.observe(plan, split, used, seconds)
    return balance.speeds(plan, split)


@given(st.integers(0, 10**6), st.lists(st.floats(0.01, 100), min_size=1, max_size=8))
def test_shares_add_up_and_none_finishes_more_than_an_item_late(total, speeds):
    counts = shares(total, speeds)
    assert sum(counts) == total
    assert all(
        count - 1.001 <= total * speed / sum(speeds) + len(speeds) for count, speed in zip(counts, speeds, strict=True)
    )
    assert shares(total, [1.0] * len(speeds)) == shares(total, len(speeds))


def test_a_worker_at_half_speed_gets_a_third_of_the_tokens_and_heads_after_two_calls():
    speeds = after([(1, 0.5)] * 2)
    assert (shares(3000, speeds), shares(12, speeds)) == ([2000, 1000], [8, 4])
    assert after([(1, 0.5)] * 9) == speeds


@pytest.mark.parametrize(
    "calls",
    [
        [(1, 0.5)],
        [(1, 1), (1, 0.2), (1, 1)],
        [(1, 0.5), (0.5, 1)] * 2,
        [(1, 0.9)] * 5,
        [(1000, 500)] * 5,
        [(1, 0.5)] * 2 + [(1, 1)] * 2,
    ],
)
def test_hiccups_small_differences_short_calls_and_a_recovery_leave_the_shares_even(calls):
    assert after(calls) == ()


def test_shares_stay_even_on_request():
    assert after([(1, 0.5)] * 3, Plan(TWO.devices, 2, by_speed=False)) == ()


def test_a_place_in_the_sequence_is_as_fast_as_its_slowest_worker():
    plan = Plan(tuple(f"cuda:{number}" for number in range(4)), 2, cfg=2)
    assert after([(1, 1, 0.5, 1)] * 2, plan, Split(rows=2, ulysses=2)) == pytest.approx([2 / 3, 4 / 3])


def test_the_planner_knows_that_tokens_follow_speed_and_rows_do_not():
    rates = Rates(ComputeRates(1, 1, 1, 1), ComputeRates(2, 2, 2, 2), 1, 1, speeds=(2, 1))
    assert [rates.gain(TWO, split) for split in (SPLIT, Split(rows=2), Split())] == [1.5, 1, 2]
