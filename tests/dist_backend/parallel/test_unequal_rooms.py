"""Real workers whose devices have unlike room."""

from dataclasses import replace

import pytest

from comfyui_parallel_dit.dist_backend.planning.approximations import Approximations
from comfyui_parallel_dit.dist_backend.planning.plan import ALONE, SHARDED, STAGED, WHOLE, Plan
from comfyui_parallel_dit.dist_backend.pool.model_manager import ModelManager
from support.cases import TOLERANCE, distance
from support.tiny import Tiny, drifted, wan_inputs

TWO = Plan(("cpu",) * 2, ulysses=2)
AUTOMATIC, STAGES = replace(TWO, automatic=True), replace(TWO, ulysses=1, stages=2, patches=1)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return Tiny("wan", tmp_path_factory.mktemp("deep"), num_layers=16)


@pytest.fixture
def rooms(monkeypatch):
    """Takes a model, and each worker's room as a share of that."""

    def limit(model, *shares):
        def ask(self, message, plan):
            answers = usual(self, message, plan)
            if type(message).__name__ != "GetFreeMemory":
                return answers
            return [replace(each, limit=share * model.bytes) for each, share in zip(answers, shares, strict=True)]

        monkeypatch.setattr(ModelManager, "ask", ask)

    usual = ModelManager.ask
    return limit


def run(pool, model, plan):
    """The placement and each worker's share of the model, after two runs that give the right result."""
    pool.vacate(1e12)
    for _ in range(2):
        assert distance(model.run(pool, plan, drift=[0] * 3), [model.expected] * 3) < TOLERANCE
    status = pool.status()
    return status["models"][-1]["placement"], [each["weight_bytes"] / model.bytes for each in status["workers"]]


def test_the_large_device_holds_it_all_while_the_small_one_streams(pool, deep, rooms):
    rooms(deep, 1.8, 0.45)
    placement, (large, small) = run(pool, deep, replace(TWO, placements=(WHOLE,)))
    assert placement["offloaded"][0] == 0 < placement["offloaded"][1] < 0.85
    assert large > 0.99 and 0.2 < small < 0.45


@pytest.mark.parametrize("shares", [(0.95, 0.42), (0.42, 0.95)])
def test_shards_follow_the_rooms(pool, deep, rooms, shares):
    rooms(deep, *shares)
    placement, held = run(pool, deep, replace(TWO, fsdp=2))
    assert placement["offloaded"] == [0, 0] and sum(held) > 1
    assert all(share / 2 < each < share for each, share in zip(held, shares, strict=True))


def test_a_stage_is_judged_against_its_own_device(pool, deep, rooms):
    rooms(deep, 0.85, 0.35)
    for plan in (replace(STAGES, stage_blocks=(12, 4)), STAGES):
        placement, held = run(pool, deep, plan)
        assert (placement["offloaded"], placement["stage_blocks"]) == ([0, 0], [12, 4])
        assert held[0] < 0.85 and held[1] < 0.35


@pytest.mark.parametrize("name", ["wan", "flux", "sd3"])
def test_rows_follow_one_another_through_exact_stages(pool, tiny, name):
    model = tiny(name)
    expected = [model.plain(model.inputs | {"hidden_states": by * model.inputs["hidden_states"]}) for by in (1, 2, 3)]
    try:
        for by, right in zip((1, 2, 3), expected, strict=True):
            inputs = model.inputs | {"hidden_states": by * model.inputs["hidden_states"]}
            assert distance(model.step(pool, STAGES, inputs, by), right) < TOLERANCE
        assert not model.on(pool).client._refuses_row_chunks
        assert pool.status()["split"]["text"] == "exact stages 2"
    finally:
        model.on(pool).end_run()


@pytest.mark.parametrize(("kind", "shares"), [(STAGED, (0.95, 0.5)), (ALONE, (0.3, 1.5)), (SHARDED, (0.9, 0.5))])
def test_the_planners_placements_are_exact_and_fit(pool, deep, rooms, kind, shares):
    rooms(deep, *shares)
    placement, held = run(pool, deep, replace(AUTOMATIC, placements=(kind,)))
    assert placement["kind"] == kind and not any(placement["offloaded"])
    assert all(each < share for each, share in zip(held, shares, strict=True))
    assert (held[0] == 0) == (kind == ALONE)


def test_a_device_with_little_room_takes_fewer_tokens(pool, deep, rooms):
    inputs = wan_inputs(1, 5, 40, 40)
    needed = deep.job(pool, inputs).activation_bytes / deep.bytes
    rooms(deep, 3, 0.19 + needed / 4)
    (ours,) = deep.run(pool, replace(TWO, placements=(WHOLE,)), inputs, drift=[0])
    assert distance(ours, deep.plain(inputs)) < TOLERANCE
    assert 0.1 < pool.status()["split"]["speeds"][1] < 0.9


def test_three_workers_gather_uneven_shards(pool, deep, rooms):
    rooms(deep, 0.8, 0.25, 0.55)
    placement, held = run(pool, deep, Plan(("cpu",) * 3, 3, fsdp=3))
    assert not any(placement["offloaded"]) and held[1] < held[2] < held[0]


@pytest.mark.parametrize(
    ("plan", "lossy", "weights", "kept"),
    [
        # In each of 16 blocks, a worker keeps two attentions' results for half the tokens.
        (replace(TWO, placements=(WHOLE,)), Approximations(broadcast=(2, 2)), 1, 16),
        # In each of its 8 blocks, it keeps the keys and the values of all the tokens.
        (replace(STAGES, patches=2, stage_blocks=(8, 8)), None, 0.6, 16),
    ],
    ids=["step cache", "stale keys"],
)
def test_the_weights_leave_room_for_what_is_kept_between_steps(pool, deep, rooms, plan, lossy, weights, kept):
    def step(at, name):
        results.append(deep.step(pool, plan, drifted(inputs, at / 10), at, lossy, name))
        return max(each["weight_bytes"] for each in pool.status()["workers"])

    inputs = wan_inputs(1, 3, 20, 20)
    one_conditioning, activations = kept * 300 * 256 * 4, deep.job(pool, inputs).activation_bytes / plan.ulysses
    room = weights * deep.bytes + activations + one_conditioning / 2
    rooms(deep, *[room / deep.bytes] * 2)
    pool.vacate(1e12)
    runs, results = [], []
    for _ in range(2):
        runs.append([step(at, name) for at in range(2) for name in ("prompt", "negative")])
        deep.on(pool).end_run()
    assert runs[0][0] > runs[0][-1] and runs[0][-1] + activations + 2 * one_conditioning <= room
    assert runs[1] == [runs[0][-1]] * 4
    # Moving the weights in the first run has lost nothing that was kept.
    assert distance(results[:4], results[4:]) < TOLERANCE < distance(results[2], deep.plain(drifted(inputs, 0.1)))

    deep.run(pool, plan, wan_inputs(), drift=[0, 0])
    assert not any(pool.status()["models"][-1]["placement"]["offloaded"])


def test_a_block_that_moves_to_another_stage_gets_its_stale_keys_anew(pool, deep, rooms):
    inputs, plan, stages = wan_inputs(1, 3, 32, 32), replace(STAGES, patches=2), []
    rooms(deep, 3, 0.6 + deep.job(pool, inputs).activation_bytes / deep.bytes)
    pool.vacate(1e12)
    for at in range(3):
        assert distance(deep.step(pool, plan, inputs, at), deep.plain(inputs)) < TOLERANCE
        stages.append(pool.status()["models"][-1]["placement"]["stage_blocks"])
    deep.on(pool).end_run()
    assert stages[0] != stages[1] == stages[2]
