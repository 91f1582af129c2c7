"""PipeFusion once it is lossy: against the algorithm written out for one process, and its state."""

import itertools
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from support.cases import TOLERANCE, distance
from support.tiny import drifted, wan_inputs

pytestmark = pytest.mark.slow

TWO = Plan(("cpu",) * 2, stages=2)
FOUR = Plan(("cpu",) * 4, ulysses=2, stages=2)
# 144 tokens, which every number of chunks and workers here shares out evenly.
INPUTS, DRIFT = wan_inputs(2, 3, 12, 16), (0, 0.3, 0.6)


@torch.inference_mode()
def written_out(wan, chunks, warmup):
    """Chunk after chunk goes through the whole model. Each self-attention sees every token's newest keys.

    Apart from that attention a token depends on no other, so each pass computes them all and keeps its own.
    """
    model, kept, plain = wan.load(), {}, F.scaled_dot_product_attention
    tokens = torch.arange(144).view(3, 6, 8)

    def one_pass(inputs, own):
        numbers = itertools.count()

        def attend(query, key, value, **unused):
            if query.shape == key.shape:
                pair = torch.stack([key, value])
                kept.setdefault(number := next(numbers), pair)[..., own, :] = pair[..., own, :]
                key, value = kept[number]
            return plain(query, key, value)

        with mock.patch.object(F, "scaled_dot_product_attention", attend):
            return model(**inputs).sample * torch.isin(tokens, own).repeat_interleave(2, 1).repeat_interleave(2, 2)

    return [
        sum(one_pass(drifted(INPUTS, by), own) for own in tokens.flatten().chunk(1 if step < warmup else chunks))
        for step, by in enumerate(DRIFT)
    ]


@pytest.mark.parametrize(
    "plan",
    [
        replace(FOUR, patches=3),
        replace(FOUR, ulysses=1, ring=2, patches=4, fsdp=2),
        replace(FOUR, ulysses=1, tensor=2),
        replace(FOUR, ulysses=1, cfg=2, patches=3, warmup=2),
        TWO,
        replace(TWO, patches=6),
    ],
    ids=lambda plan: f"{plan}, {plan.patches} patches",
)
def test_it_is_the_algorithm(pool, wan, plan):
    expected = written_out(wan, plan.patches or plan.stages, plan.warmup)
    assert distance(expected, written_out(wan, 1, 1)) > 20 * TOLERANCE, "exact attention would pass"
    assert distance(wan.run(pool, plan, INPUTS, drift=DRIFT), expected) < TOLERANCE


@pytest.mark.parametrize("plan", [replace(TWO, patches=1), replace(TWO, warmup=3)])
def test_one_patch_or_a_long_warm_up_is_exact(pool, wan, plan):
    assert distance(wan.run(pool, plan, INPUTS, drift=DRIFT), written_out(wan, 1, 1)) < TOLERANCE


def test_stale_keys_reach_neither_another_conditioning_nor_another_run(pool, wan):
    negated = wan.inputs | {"hidden_states": -wan.inputs["hidden_states"]}

    def error(name, inputs=None):
        return distance(wan.step(pool, TWO, inputs, 5, None, name), wan.expected)

    error("a"), error("b", negated)
    assert error("a") < TOLERANCE < error("b") / 20
    error("a", negated)
    wan.on(pool).end_run()
    assert error("a") < TOLERANCE


def test_a_cancel_at_any_moment_stops_the_stages_and_keeps_the_workers(flux):
    class Cancel(BaseException):
        pass

    def poll():
        if deadline and time.monotonic() > deadline[0]:
            raise Cancel

    deadline, pids = [], set()
    with Pool(poll) as pool:
        for plan in (replace(FOUR, patches=3, fsdp=2), Plan(FOUR.devices, stages=4)):
            right = flux.run(pool, plan, drift=DRIFT)
            for seconds in (0.05, 0.34, 0.8):
                pids.update(worker["pid"] for worker in pool.status()["workers"])
                deadline.append(time.monotonic() + seconds)
                with pytest.raises(Cancel):
                    flux.run(pool, plan, drift=DRIFT * 100)
                deadline.clear()
                assert distance(flux.run(pool, plan, drift=DRIFT), right) == 0
        assert {worker["pid"] for worker in pool.status()["workers"]} == pids
