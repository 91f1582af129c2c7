"""The exact accelerators, 8-bit exchange and the run's account, on two real workers."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import ModelSpec, Pool, split_selector
from comfyui_parallel_dit.dist_backend.pool.balance import LoadBalancer
from comfyui_parallel_dit.dist_backend.weights.patches import Patch
from support import recordings
from support.cases import CASES, ONE_OF_EACH_FAMILY, TOLERANCE, distance
from support.models import seeded
from support.steps import drifted, job, run

TWO = ("cpu",) * 2
ULYSSES, RING = Plan(TWO, 2), Plan(TWO, ring=2)
TRACED = replace(ULYSSES, is_traced=True)
WAN = {"x": seeded("x", 1, 16, 3, 6, 10), "timestep": torch.tensor([500.0]), "context": seeded("text", 1, 5, 4096)}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def pool(traces):
    with Pool(trace_folder=lambda: traces) as pool:
        yield pool


@pytest.fixture
def wan(model_file):
    return ModelSpec.of(model_file("wan_t2v"))


def take_trace(traces):
    (path,) = traces.iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    path.unlink()
    return events


def linear_layers(pool, traces, model, steps):
    run(pool, model, TRACED, WAN, drift=range(steps))
    return sum(event["name"] == "aten::linear" and event["pid"] == 0 for event in take_trace(traces))


@pytest.mark.parametrize(("share", "kept"), [(1, 6), (0.0009, 2), (0, 0)])
def test_the_prompts_layers_run_once_a_run_within_the_budget(pool, traces, wan, monkeypatch, share, kept):
    monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", share)
    first = linear_layers(pool, traces, wan, 1)
    assert linear_layers(pool, traces, wan, 3) == 3 * first - 2 * kept


def step_at_each(monkeypatch, *speeds):
    waiting = list(speeds)
    monkeypatch.setattr(LoadBalancer, "speeds", lambda *unused: waiting.pop(0))


def test_the_prompts_layers_stay_cached_when_the_workers_shares_change(pool, traces, wan, monkeypatch):
    monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", 1)
    steady = linear_layers(pool, traces, wan, 3)
    step_at_each(monkeypatch, (), (1.3, 0.7), (0.9, 1.1))
    assert linear_layers(pool, traces, wan, 3) == steady


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
def test_what_was_kept_for_other_shares_changes_no_bit(pool, model_file, monkeypatch, case):
    model = ModelSpec.of(model_file(CASES[case].model))
    inputs, results = recordings.inputs_of(pool, model, ULYSSES, recordings.load(case)), []
    for share in (1, 0):
        monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", share)
        step_at_each(monkeypatch, (), (1.4, 0.6), (0.6, 1.4))
        results.append(run(pool, model, ULYSSES, inputs, drift=range(3)))
    assert distance(*results) == 0


@pytest.mark.sampled
@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
@pytest.mark.parametrize("plan", [ULYSSES, Plan(TWO, tensor=2), replace(ULYSSES, compile="cudagraphs")], ids=str)
def test_what_is_kept_or_replayed_changes_no_bit(pool, model_file, monkeypatch, case, plan):
    model = ModelSpec.of(model_file(CASES[case].model))
    inputs = recordings.inputs_of(pool, model, plan, recordings.load(case))
    monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", 1)
    ours = run(pool, model, plan, inputs, drift=range(3))
    monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", 0)
    assert distance(ours, run(pool, model, replace(plan, compile=None), inputs, drift=range(3))) == 0


def test_nothing_is_kept_for_another_prompt_shape_split_or_lora(pool, wan):
    factors = {"up": seeded("up", 256, 2), "down": seeded("down", 2, 256)}
    lora = {"blocks.0.cross_attn.k.weight": [Patch("lora", factors)]}
    changes = [
        (WAN | {"context": -WAN["context"]}, ULYSSES, None),
        (WAN | {"x": WAN["x"].transpose(3, 4)}, ULYSSES, None),
        (WAN, RING, None),
        (WAN, ULYSSES, lora),
    ]
    for inputs, plan, patches in changes:
        (expected,) = run(pool, wan, plan, inputs, drift=[0], patches=patches)
        pool.call_each(wan, ULYSSES, [job(WAN)])
        assert distance(pool.call_each(wan, plan, [job(inputs)], patches), expected) == 0
        pool.call(wan, ULYSSES, WAN)
        assert distance(pool.call(wan, plan, inputs, patches=patches), expected) == 0
        pool.rest()


@pytest.mark.sampled
@pytest.mark.parametrize("plan", [ULYSSES, RING], ids=str)
@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
def test_unequal_shares_match_the_stock_model(pool, model_file, monkeypatch, case, plan):
    monkeypatch.setattr(split_selector.LoadBalancer, "speeds", lambda *unused: [0.4, 1.6])
    recording = recordings.load(case)
    ours = recordings.replay(pool, ModelSpec.of(model_file(CASES[case].model)), plan, recording)
    assert pool.status()["split"]["speeds"] == [0.4, 1.6]
    assert distance(ours, recording["output"]) < TOLERANCE
    if plan is RING:
        slow, quick = (worker["sent_bytes"] for worker in pool.status()["workers"])
        assert quick > 2 * slow


@pytest.mark.parametrize("plan", [ULYSSES, RING, Plan(TWO, stages=2)], ids=str)
def test_heads_in_batches_match_heads_at_once(pool, model_file, plan):
    """Large enough for batches. The second step's stale keys are the true ones."""
    model = ModelSpec.of(model_file("minimax_pruned"))
    inputs = recordings.inputs_of(pool, model, plan, recordings.load("minimax_t2v"))
    frames = inputs["video"].shape[2]
    start, stop, _ = inputs["segments"][-1]
    inputs |= {
        "video": seeded("long", 1, 24, 8 * frames, 9, 10),
        "positions": torch.cat([inputs["positions"][:start], *(inputs["positions"][start:] + at for at in range(8))]),
        "segments": [*inputs["segments"][:-1], (start, start + 8 * (stop - start), "video")],
    }
    assert (
        distance(run(pool, model, plan, inputs, drift=[0, 0]), pool.call(model, Plan(TWO, tensor=2), inputs) * 2)
        < TOLERANCE
    )


@pytest.mark.parametrize("plan", [ULYSSES, RING], ids=str)
def test_8_bit_exchange_sends_about_a_quarter_of_fp32(pool, wan, plan):
    outputs, sent = [], []
    for each in (plan, replace(plan, in_8_bits=True)):
        outputs.append(pool.call(wan, each, WAN))
        sent.append(pool.status()["workers"][0]["sent_bytes"])
    assert sent[1] / sent[0] == pytest.approx(132 / 512)
    assert TOLERANCE < distance(*outputs) < 0.05


def test_a_run_ends_with_one_line_and_on_request_one_trace_of_all_ranks(pool, traces, wan, caplog):
    pool.rest()
    with caplog.at_level(logging.INFO):
        for step in (0, 0, 1, 1, 2, 2):
            pool.call_each(wan, TRACED, [job(drifted(WAN, step), step)])
        pool.rest()
        pool.rest()
    assert re.findall(r"(\d+) step\(s\) at [\d.]+ s each, \d+% of it waiting on the link", caplog.text) == ["3"]
    events = take_trace(traces)
    blocks = [[each for each in events if each["name"] == "block 2" and each["pid"] == rank] for rank in (0, 1)]
    assert [len(each) for each in blocks] == [4, 4]
    # The ranks exchange inside a block, so on one clock their blocks overlap.
    assert all(a["ts"] < b["ts"] + b["dur"] and b["ts"] < a["ts"] + a["dur"] for a, b in zip(*blocks, strict=True))
    assert any(each["name"] == "waiting on the link" for each in events)
