"""The step caches and fast attention, on real workers."""

import pytest
import torch
from diffusers import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig

from comfyui_parallel_dit.dist_backend.accel.fast_attention import window_attention
from comfyui_parallel_dit.dist_backend.attention.kernels import torch_cpu
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning import calibration
from comfyui_parallel_dit.dist_backend.planning.approximations import (
    Approximations,
    AttentionMethod,
    FastAttention,
    StepCache,
)
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from support.cases import TOLERANCE, distance
from support.models import seeded
from support.tiny import DRIFT, TINY, drifted

ONE, FOUR = Plan(("cpu",)), ("cpu",) * 4
ULYSSES = Plan(FOUR, 4)
FIRST_BLOCK = Approximations(first_block=0.1)
KEEP = AttentionMethod.KEEP_OUTPUT | AttentionMethod.KEEP_RESIDUAL
EVERY_METHOD = (
    0,
    AttentionMethod.WINDOW,
    AttentionMethod.SHARE,
    AttentionMethod.CFG,
    AttentionMethod.WINDOW | AttentionMethod.CFG,
    AttentionMethod.WINDOW,
)


def fast(methods, half=None):
    return lambda step: Approximations(window=4, methods=[int(methods[step] | KEEP)] * 4, prompt_half=half)


@pytest.fixture(scope="module")
def alone():
    with Pool() as pool:
        yield pool


@pytest.mark.sampled
@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("method", ["first_block", "broadcast", "fast"])
def test_every_split_approximates_as_one_worker_does(alone, pool, tiny, name, method):
    model = tiny(name)
    approximations = {
        "first_block": lambda step: FIRST_BLOCK,
        "broadcast": lambda step: Approximations(broadcast=(2, 3)),
        "fast": fast(EVERY_METHOD, 1),
    }[method]
    expected = model.run(alone, ONE, None, approximations)
    assert distance(expected, model.run(alone, ONE)) > 2 * TOLERANCE
    mixed = Plan(FOUR, ring=1 if method == "fast" else 2, ulysses=2 if method == "fast" else 1, cfg=2, fsdp=4)
    for plan in (ULYSSES, mixed, Plan(FOUR, 2, tensor=2)):
        assert distance(model.run(pool, plan, None, approximations), expected) < TOLERANCE, plan


def test_a_change_on_one_worker_alone_is_weighed_against_all_the_tokens(alone, pool, wan):
    def second_step(pool, plan, change):
        changed = wan.inputs | {"hidden_states": wan.inputs["hidden_states"].clone()}
        changed["hidden_states"][1, :, 2, 4:] += change
        outputs = [wan.step(pool, plan, each, 0, Approximations(0.03)) for each in (wan.inputs, changed)]
        wan.on(pool).end_run()
        return outputs[1], distance(outputs[1], wan.plain(changed)) > TOLERANCE

    for change, skips in ((0.1, True), (30, False)):
        expected, skipped = second_step(alone, ONE, change)
        assert skipped == skips
        assert distance(second_step(pool, Plan(FOUR, 2, cfg=2), change)[0], expected) < TOLERANCE


def test_jobs_that_share_weights_skip_different_steps(alone, pool, wan):
    drifts, plan, together = (DRIFT, (0, 0.6, 0.601, 0.602, 0, 0.001)), Plan(FOUR, 2, data=2, fsdp=4), []
    for step, amounts in enumerate(zip(*drifts, strict=True)):
        jobs = [wan.job(pool, drifted(wan.inputs, by), step, FIRST_BLOCK, str(at)) for at, by in enumerate(amounts)]
        together.append(wan.on(pool).call_each(plan, jobs))
    wan.on(pool).end_run()
    for ours, drift in zip(zip(*together, strict=True), drifts, strict=True):
        assert distance(ours, wan.run(alone, ONE, None, lambda step: FIRST_BLOCK, drift)) < TOLERANCE


@pytest.mark.parametrize("method", ["first_block", "broadcast"])
def test_the_step_caches_match_diffusers_hooks(pool, wan, method):
    plain = wan.load()
    if method == "first_block":
        config, approximations = FirstBlockCacheConfig(0.1), FIRST_BLOCK
    else:
        config = PyramidAttentionBroadcastConfig(2, None, 3, current_timestep_callback=lambda: 500)
        approximations = Approximations(broadcast=(2, 3))
    plain.enable_cache(config)
    with torch.no_grad(), plain.cache_context("prompt"):
        expected = [plain(**drifted(wan.inputs, amount)).sample for amount in DRIFT]
    assert distance(wan.run(pool, ULYSSES, None, lambda step: approximations), expected) < TOLERANCE


def test_nothing_is_reused_from_another_run_conditioning_or_size(pool, wan):
    always, other = Approximations(first_block=9, broadcast=(9, 9)), drifted(wan.inputs, 1)
    smaller = other | {"hidden_states": other["hidden_states"][:, :, :2]}
    for inputs, name, ends in ((other, "prompt", True), (other, "negative", False), (smaller, "prompt", False)):
        wan.step(pool, ULYSSES, None, 0, always)
        if ends:
            wan.on(pool).end_run()
        assert distance(wan.step(pool, ULYSSES, inputs, 1, always, name), wan.plain(inputs)) < TOLERANCE
        wan.on(pool).end_run()


@pytest.mark.parametrize("tokens", [3, 9, 16, 37])
def test_window_attention_is_masked_attention(tokens):
    q, k, v = (seeded(name, 2, tokens, 3, 8) * 2 for name in "qkv")
    every = torch.arange(tokens)
    first = (every // 4 * 4 - 2).clamp(0, max(0, tokens - 8))[:, None]
    mask = (first <= every) & (every < first + 8)
    expected = torch.nn.functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), mask)
    assert mask[(every[:, None] - every).abs() <= 2].all()
    assert distance(window_attention(torch_cpu, q, k, v, 4, [range(tokens)]), expected.transpose(1, 2)) < 1e-5


def test_fast_attention_loses_nothing_where_nothing_changes(pool, wan):
    same_rows = {name: value[:1].repeat_interleave(2, 0) for name, value in wan.inputs.items()}
    ours = wan.run(pool, ULYSSES, same_rows, fast(EVERY_METHOD, 0), [0] * 6)
    assert distance(ours, [wan.plain(same_rows)] * 6) < TOLERANCE


def test_a_calibration_is_exact_and_the_same_on_any_workers(alone, pool, wan):
    tables, measuring = [], Approximations(window=4, prompt_half=0)
    inputs = wan.inputs | {name: wan.inputs[name][:1].repeat_interleave(2, 0) for name in ("hidden_states", "timestep")}
    for each, plan in ((alone, ONE), (pool, ULYSSES), (pool, Plan(FOUR, 2, tensor=2))):
        sums = {}
        for step, amount in enumerate(DRIFT):
            out = wan.step(each, plan, drifted(inputs, amount), step, measuring)
            sums[step] = wan.on(each).client.measured
        wan.on(each).end_run()
        assert distance(out, wan.plain(drifted(inputs, DRIFT[-1]))) < TOLERANCE
        tables.append(calibration.relative_errors(sums, len(DRIFT)))
    assert tables[0][0][0] == [None, None, 0]
    assert tables[0][3][0][0] > 20 * tables[0][2][0][0] > 0
    for table in tables[1:]:
        assert distance(torch.tensor(table[1:]), torch.tensor(tables[0][1:])) < TOLERANCE


@pytest.mark.parametrize(
    ("plan", "shortcuts", "message"),
    [
        (Plan(FOUR, 2, stages=2), FIRST_BLOCK, "StepCache cannot be used with PipeFusion"),
        (Plan(FOUR, 2, ring=2), Approximations(window=4), "cannot use ring attention. Set ring_degree to 1"),
    ],
)
def test_what_cannot_be_combined_is_refused_and_the_workers_kept(pool, wan, plan, shortcuts, message):
    with pytest.raises(InputError, match=message):
        wan.step(pool, plan, None, 0, shortcuts)
    assert pool.status()["state"] == "idle"


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (StepCache, {"threshold": float("nan")}, "threshold is nan"),
        (StepCache, {"method": "tea"}, "one of first_block, attention_broadcast"),
        (StepCache, {"start_percent": 0.8, "end_percent": 0.2}, "with the start first"),
        (StepCache, {"self_attention_every": 0}, "self_attention_every is 0"),
        (FastAttention, {"n_calib": 0}, "n_calib is 0"),
        (FastAttention, {"threshold": -1}, "threshold is -1"),
    ],
)
def test_bad_settings_are_refused(kind, settings, message):
    with pytest.raises(InputError, match=message):
        kind(**settings)
