"""The planner, on Wan 14B's shape with made-up rates, and on real workers."""

from dataclasses import replace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.planning import planner
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.cost import ComputeRates, LayerShape, ModelShape, Rates, Split, Work
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan
from support.cases import TOLERANCE, distance
from support.tiny import wan_inputs

WIDTH, SQUARE = 5120, 5120**2
TERMS = [
    LayerShape(40, ["video"], ["video"], 40, WIDTH, 2 * SQUARE, 2 * SQUARE),
    LayerShape(40, ["video"], ["text"], 40, WIDTH, 2 * SQUARE, 2 * SQUARE),
    LayerShape(40, ["video"], [], 0, 13824, 2 * WIDTH * 13824, 0),
]
WAN_14B = ModelShape(TERMS, ["video"], 40, WIDTH, 2)
GPU = ComputeRates(product=1 / 80e12, attention=1 / 70e12, byte=1 / 400e9, call=5e-6)


def options(gpus, tokens, batch, link, jobs=1, **settings):
    plan, work = make_plan(ParallelConfig(**settings), gpus), Work(batch, {"video": tokens, "text": 512})
    splits = planner.allowed(plan, jobs, batch, everyone=False)
    return planner.ranked(plan, splits, work, WAN_14B, Rates(GPU, GPU, link, 3e-5))


@pytest.mark.parametrize(
    ("gpus", "tokens", "batch", "link", "jobs", "chosen"),
    [
        (8, 32760, 1, 300e9, 1, Split(ulysses=8)),
        (2, 32760, 2, 6e9, 1, Split(rows=2)),
        (2, 32760, 1, 3e9, 1, Split(ulysses=2)),
        # Its 40 heads do not divide by 16.
        (16, 75600, 1, 300e9, 1, Split(ring=2, ulysses=8)),
        (4, 1024, 1, 0.3e9, 1, Split()),
        (4, 1024, 2, 0.3e9, 1, Split(rows=2)),
        (4, 4096, 1, 6e9, 4, Split(jobs=4)),
    ],
)
def test_the_choice_follows_the_size_the_batch_and_the_link(gpus, tokens, batch, link, jobs, chosen):
    assert options(gpus, tokens, batch, link, jobs)[0].split == chosen


@pytest.mark.parametrize(
    ("gpus", "tokens", "link", "group", "settings", "chosen"),
    [
        (2, 4096, 300e9, 1, {}, "qkv"),
        (2, 4096, 16e9, 1, {}, "qkv"),
        (2, 4096, 8e9, 1, {}, "recompute"),
        (4, 4096, 8e9, 4, {}, "keys"),
        (4, 4096, 8e9, 1, {}, "qkv"),
        # A picture must repeat to the last bit when the degrees are given.
        (2, 4096, 3e9, 1, {"ulysses_degree": 2}, "qkv"),
        (2, 4096, 300e9, 1, {"ulysses_degree": 2, "exchange": "recompute"}, "recompute"),
        (2, 4096, 8e9, 1, {"exchange_8bit": True}, "qkv"),
    ],
)
def test_the_exchange_follows_the_link_and_the_heads(gpus, tokens, link, group, settings, chosen):
    attention = replace(TERMS[0], heads=40 // group // 4 * 4, for_key=2 * SQUARE // group, group=group)
    shape = replace(WAN_14B, terms=[attention, *TERMS[1:]], swaps=("hidden", "recompute"))
    plan, work = make_plan(ParallelConfig(**settings), gpus), Work(1, {"video": tokens, "text": 512})
    splits = planner.with_exchanges(plan, planner.allowed(plan, 1, 1, everyone=True), shape)
    best = planner.ranked(plan, splits, work, shape, Rates(GPU, GPU, link, 3e-5))[0]
    assert best.split.exchange == chosen


@pytest.mark.parametrize(
    ("fields", "chosen"),
    [
        ({}, "qkv"),
        ({"sends_early": False, "swaps": ["recompute"]}, "recompute"),
        ({"is_fused": True, "sends_early": False, "swaps": ["hidden"]}, "hidden"),
    ],
)
def test_the_exchange_follows_what_can_be_computed_while_it_travels(fields, chosen):
    shape = replace(WAN_14B, **{"swaps": ("hidden", "recompute")} | fields)
    plan, work = make_plan(ParallelConfig(), 2), Work(1, {"video": 4096, "text": 512})
    splits = planner.with_exchanges(plan, planner.allowed(plan, 1, 1, everyone=True), shape)
    assert planner.ranked(plan, splits, work, shape, Rates(GPU, GPU, 11e9, 3e-5))[0].split.exchange == chosen


@given(*(st.integers(1, 4),) * 3, st.booleans(), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.booleans())
def test_every_split_keeps_the_explicit_degrees(ulysses, ring, data, cfg, batch, jobs, automatic, everyone):
    workers = ulysses * ring * data * (1 + cfg)
    plan = Plan(("cpu",) * workers, ulysses, ring, 1 + cfg, data=data, automatic=automatic)
    splits = planner.allowed(plan, jobs, batch, everyone)
    assert len(set(splits)) == len(splits) and (automatic or len(splits) == 1)
    assert max(split.workers for split in splits) == workers
    for split in splits:
        assert split.rows <= batch and split.jobs <= jobs
        assert split.workers == workers or (automatic and not everyone and split.workers % (workers // ulysses) == 0)
        assert split.ring == ring or (automatic and ring == 1)
        assert split.jobs * split.rows >= data or min(batch, jobs) < data


def test_on_real_workers_a_new_size_changes_the_split_and_reads_no_weight(pool, wan, caplog):
    plan = make_plan(ParallelConfig("cpu"))
    with caplog.at_level("INFO"):
        assert wan.error(pool, plan) < TOLERANCE
    assert "for wan, " in caplog.text and "times as long" in caplog.text
    workers = [psutil.Process(worker["pid"]) for worker in pool.status()["workers"]]
    before = [worker.io_counters().read_chars for worker in workers]
    for inputs in (wan_inputs(1), wan_inputs(1, 1, 2, 2)):
        assert distance(wan.run(pool, plan, inputs, drift=[0, 0]), [wan.plain(inputs)] * 2) < TOLERANCE
    # One token cannot be shared, so the second worker is left idle.
    assert pool.status()["split"]["reason"].startswith("one worker, predicted")
    assert all(worker.io_counters().read_chars - was < 3e6 for worker, was in zip(workers, before, strict=True))
