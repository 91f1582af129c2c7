"""The exact accelerators, 8-bit exchange and the run's account, on two real workers."""

import json
import logging
import re
from dataclasses import replace

import pytest

from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool, split_selector
from comfyui_parallel_dit.dist_backend.pool.balance import LoadBalancer
from support.cases import TOLERANCE, distance
from support.models import seeded
from support.tiny import TINY, drifted, wan_inputs

TWO = ("cpu",) * 2
ULYSSES, RING = Plan(TWO, 2), Plan(TWO, ring=2)
TRACED = replace(ULYSSES, is_traced=True)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def pool(traces):
    with Pool(trace_folder=lambda: traces) as pool:
        yield pool


def take_trace(traces):
    (path,) = traces.iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    path.unlink()
    return events


def linear_layers(pool, traces, wan, steps):
    wan.run(pool, TRACED, wan_inputs(text=17), drift=range(steps))
    return sum(event["name"] == "aten::linear" and event["pid"] == 0 for event in take_trace(traces))


def test_the_prompts_layers_run_once_a_run_within_the_budget(pool, traces, wan, monkeypatch):
    counts = []
    for share in (0, 1):
        monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", share)
        counts.append(linear_layers(pool, traces, wan, 4) - linear_layers(pool, traces, wan, 3))
    # A prompt is recognised as the second block is given it, whose keys and values are then kept.
    assert counts[0] - counts[1] == 2


@pytest.mark.parametrize("name", TINY)
def test_what_was_kept_for_other_shares_changes_no_bit(pool, tiny, monkeypatch, name):
    results = []
    for share in (1, 0):
        speeds = iter([(), (1.4, 0.6), (0.6, 1.4)])
        monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", share)
        monkeypatch.setattr(LoadBalancer, "speeds", lambda *unused, speeds=speeds: next(speeds))
        results.append(tiny(name).run(pool, ULYSSES, drift=range(3)))
    assert distance(*results) == 0


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("plan", [ULYSSES, Plan(TWO, tensor=2), replace(ULYSSES, compile="cudagraphs")], ids=str)
def test_what_is_kept_or_replayed_changes_no_bit(pool, tiny, monkeypatch, name, plan):
    monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", 1)
    ours = tiny(name).run(pool, plan, drift=range(3))
    monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", 0)
    assert distance(ours, tiny(name).run(pool, replace(plan, compile=None), drift=range(3))) == 0


def test_nothing_is_kept_for_another_prompt_shape_or_split(pool, wan, monkeypatch):
    monkeypatch.setattr(split_selector, "_RUN_CACHE_SHARE", 1)
    usual = wan_inputs(text=17)
    changes = [
        (usual | {"encoder_hidden_states": -usual["encoder_hidden_states"]}, ULYSSES),
        (usual | {"hidden_states": usual["hidden_states"].transpose(3, 4)}, ULYSSES),
        (usual, RING),
    ]
    for inputs, plan in changes:
        (expected,) = wan.run(pool, plan, inputs, drift=[0])
        wan.step(pool, ULYSSES, usual), wan.step(pool, ULYSSES, usual)
        assert distance(wan.step(pool, plan, inputs), expected) == 0
        wan.on(pool).end_run()


@pytest.mark.parametrize(
    "plan", [ULYSSES, RING, replace(ULYSSES, exchange="hidden")], ids=["ulysses", "ring", "hidden"]
)
@pytest.mark.parametrize("name", TINY)
def test_unequal_shares_are_exact(pool, tiny, monkeypatch, name, plan):
    monkeypatch.setattr(LoadBalancer, "speeds", lambda *unused: [0.4, 1.6])
    assert tiny(name).error(pool, plan) < TOLERANCE
    assert pool.status()["split"]["speeds"] == [0.4, 1.6]
    if plan is RING:
        slow, quick = (worker["sent_bytes"] for worker in pool.status()["workers"])
        assert quick > 2 * slow


@pytest.mark.parametrize("plan", [ULYSSES, RING], ids=str)
def test_heads_in_batches_are_exact(pool, tiny, plan):
    """Large enough for batches of heads, and for early sends."""
    model = tiny("sd3")
    inputs = model.inputs | {
        "hidden_states": seeded("large", 2, 16, 32, 32),
        "encoder_hidden_states": seeded("long", 2, 1801, 64),
    }
    assert distance(model.run(pool, plan, inputs, drift=[0, 0]), [model.plain(inputs)] * 2) < TOLERANCE


@pytest.mark.parametrize("plan", [ULYSSES, RING], ids=str)
def test_8_bit_exchange_sends_about_a_quarter_of_fp32(pool, wan, plan):
    outputs, sent = [], []
    for each in (plan, replace(plan, in_8_bits=True)):
        outputs.append(wan.run(pool, each, drift=[0, 0]))
        sent.append(pool.status()["workers"][0]["sent_bytes"])
    # The result is gathered exactly.
    assert sent[1] / sent[0] == pytest.approx(0.3, abs=0.03)
    assert TOLERANCE < distance(*outputs) < 0.05


def test_a_run_ends_with_one_line_and_on_request_one_trace_of_all_ranks(pool, traces, wan, caplog):
    pool.rest()
    with caplog.at_level(logging.INFO):
        for step in (0, 0, 1, 1, 2, 2):
            wan.step(pool, TRACED, drifted(wan.inputs, step), step)
        pool.rest()
        pool.rest()
    assert re.findall(r"(\d+) step\(s\) at [\d.]+ s each, \d+% of it waiting on the link", caplog.text) == ["3"]
    events = take_trace(traces)
    blocks = [[each for each in events if each["name"] == "block blocks.1" and each["pid"] == rank] for rank in (0, 1)]
    assert [len(each) for each in blocks] == [4, 4]
    # The ranks exchange inside a block, so on one clock their blocks overlap.
    assert all(a["ts"] < b["ts"] + b["dur"] and b["ts"] < a["ts"] + a["dur"] for a, b in zip(*blocks, strict=True))
    assert any(each["name"] == "waiting on the link" for each in events)
