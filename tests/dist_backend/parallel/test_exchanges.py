"""The exchanges other than Ulysses' own, on real workers."""

from dataclasses import replace

import pytest

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan
from support.cases import TOLERANCE, distance
from support.tiny import TINY, wan_inputs

TWO = Plan(("cpu",) * 2, 2, by_speed=False)
NEW = ["keys", "hidden", "recompute"]


def sent(pool):
    return pool.status()["workers"][0]["sent_bytes"]


def test_each_exchange_sends_its_share_of_ulysses_bytes(pool, wan):
    sizes = {}
    for name in ("qkv", *NEW):
        assert wan.error(pool, replace(TWO, exchange=name)) < TOLERANCE
        assert pool.status()["split"]["exchange"] == name and f"the exchange {name}" not in wan.left_out(pool)
        assert wan.on(pool).client.trace.replayed_blocks == 2 and not wan.on(pool).client.trace.gathers_in_a_block
        sizes[name] = sent(pool)
    assert [sizes[name] / sizes["qkv"] for name in NEW] == pytest.approx([1, 0.75, 0.5], abs=0.04)


@pytest.mark.parametrize("exchange", NEW)
@pytest.mark.parametrize("name", TINY)
def test_each_is_exact_over_several_steps_on_sharded_weights(pool, tiny, name, exchange):
    model, plan = tiny(name), replace(TWO, exchange=exchange, fsdp=2)
    assert distance(model.run(pool, plan, drift=[0, 0.5]), model.run(pool, TWO, drift=[0, 0.5])) < TOLERANCE


@pytest.mark.parametrize("exchange", NEW)
def test_one_run_may_have_latents_of_several_shapes(pool, wan, exchange):
    for shape in [(2, 4, 12), (2, 12, 4), (1, 10, 14), (2, 4, 12)]:
        inputs = wan_inputs(2, *shape)
        assert distance(wan.call(pool, replace(TWO, exchange=exchange), inputs), wan.plain(inputs)) < TOLERANCE
    wan.on(pool).end_run()


@pytest.mark.parametrize("exchange", NEW[1:])
def test_a_long_hidden_state_is_swapped_in_pieces(pool, wan, exchange):
    inputs, plan = wan_inputs(1, 3, 38, 42), replace(TWO, exchange=exchange)
    for _ in range(3):
        assert distance(wan.call(pool, plan, inputs), wan.plain(inputs)) < TOLERANCE
    assert wan.on(pool).client.trace.replayed_blocks == 2
    wan.on(pool).end_run()


@pytest.mark.parametrize("exchange", NEW)
def test_each_goes_with_cfg_parallel(pool, wan, exchange):
    assert wan.error(pool, Plan(("cpu",) * 4, 2, cfg=2, exchange=exchange)) < TOLERANCE
    assert not wan.on(pool).client.trace.gathers_in_a_block


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"exchange": "hidden", "ulysses_degree": 4}, "more than two workers"),
        ({"exchange": "keys", "ring_degree": 2}, "ring_degree"),
        ({"exchange": "recompute", "tensor_parallel_degree": 2}, "tensor parallel"),
        ({"exchange": "keys", "pipefusion_parallel_degree": 2}, "PipeFusion"),
        ({"exchange": "hidden", "exchange_8bit": True}, "exchange_8bit"),
        ({"exchange": "Hidden "}, "Choose one of auto, qkv, keys, hidden, recompute"),
    ],
)
def test_an_exchange_that_another_setting_rules_out_is_refused_by_name(settings, named):
    with pytest.raises(InputError, match=f"exchange is .*{named}"):
        make_plan(ParallelConfig("cpu", **settings))
