"""Uneven shares, the caches, fast attention and compiling, for any model and any patch."""

import shutil
from dataclasses import replace

import pytest

from support.architectures import flow as architecture_flow
from support.cases import AXES, CASES, TOLERANCE, distance
from support.loras import lora
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

WAN, TWO = "wan_t2v", AXES["ulysses"]
FAST = {"n_calib": 1, "window_size": 8}
LOSSY = {
    "first block": ("ParallelDiTStepCache", {"threshold": 0}, {"threshold": 5}),
    "broadcast": (
        "ParallelDiTStepCache",
        {"method": "attention_broadcast", "end_percent": 0.15},
        {"method": "attention_broadcast"},
    ),
    "fast attention": ("ParallelDiTFastAttention", FAST | {"threshold": 0}, FAST | {"threshold": 2}),
}
MODELS = {
    "a patch": lambda server, config: Workflow(server, WAN, config).patch("TestBlockClosure"),
    "two lists": lambda server, config: Workflow(server, "flux_schnell", config).patch("TestIdleForward"),
    "Kandinsky": lambda server, config: architecture_flow(server, "Kandinsky5", config),
}


def left_out(server):
    way = server.status()["way"]
    assert way["engine"] == "comfyui", way
    return way["left_out"]


@pytest.mark.sampled
@pytest.mark.parametrize("method", LOSSY)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("other", ["cfg", "tensor"])
def test_a_lossy_node_is_exact_when_idle_and_otherwise_the_same_on_any_split(server, method, model, other):
    (node, exact, lossy), build = LOSSY[method], MODELS[model]

    def flow(config, settings):
        return build(server, config).patch(node, **settings).sample(steps=5)

    right, (ours, again) = build(server, STOCK).sample(steps=5).run(), flow(TWO, lossy).twice()
    assert node not in left_out(server)
    assert distance(ours, again) < TOLERANCE < distance(ours, right) < 2
    assert distance(flow(TWO, exact).run(), right) < TOLERANCE
    assert distance(flow(AXES[other] | {"ulysses_degree": 1}, lossy).run(), ours) < TOLERANCE


def test_a_lossy_node_that_cannot_apply_is_named_with_the_reason(server):
    start = len(server.log())
    flow = Workflow(server, WAN, TWO).patch("TestOwnKernel").patch("ParallelDiTFastAttention", **FAST).sample()
    assert distance(flow.run(), Workflow(server, WAN, STOCK).patch("TestOwnKernel").sample().run()) < TOLERANCE
    assert "a kernel of its own" in left_out(server)["ParallelDiTFastAttention"]
    Workflow(server, WAN, TWO).patch("TestHoldsLock").patch("ParallelDiTStepCache").sample().run()
    assert server.status()["way"]["left_out"] == {"ParallelDiTStepCache": "the model runs as stock"}
    for node in ("ParallelDiTFastAttention", "ParallelDiTStepCache"):
        assert server.log()[start:].count(f"{node} does not apply") == 1


@pytest.mark.parametrize(
    ("case", "exchange", "share"), [(WAN, "hidden", 0.75), (WAN, "recompute", 0.5), ("qwen_edit_2511", "hidden", 0.75)]
)
def test_the_workers_swap_the_hidden_state_under_a_lora_and_send_less(server, case, exchange, share):
    name, sent = server.lora_file(lora(CASES[case].model)), []
    expected = Workflow(server, case, STOCK).lora(name).sample().settled()
    for each in ("qkv", exchange):
        for ours in Workflow(server, case, TWO | {"exchange": each}).lora(name).sample().twice():
            assert distance(ours, expected) < TOLERANCE
        sent.append(sum(worker["sent_bytes"] for worker in server.status()["workers"]))
    assert not left_out(server) and sent[1] / sent[0] == pytest.approx(share, abs=0.08)


def test_an_exchange_that_a_fused_layer_rules_out_is_named(server):
    ours = Workflow(server, "flux_schnell", TWO | {"exchange": "recompute"}).sample().run()
    assert distance(ours, Workflow(server, "flux_schnell", STOCK).sample().run()) < TOLERANCE
    assert list(left_out(server)) == ["the exchange recompute"] and server.status()["split"]["exchange"] == "qkv"


@pytest.mark.parametrize("axis", ["ulysses", "ring"])
@pytest.mark.parametrize("patch", [None, "TestSparseAttention"])
def test_shares_follow_the_workers_speeds(server, axis, patch):
    def flow():
        plain = Workflow(server, WAN, STOCK)
        return plain.patch(patch) if patch else plain

    expected = flow().sample().run()
    server.ask("TestSetSpeeds", speeds="[1.6, 0.4]")
    try:
        assert all(distance(each, expected) < TOLERANCE for each in flow().apply(AXES[axis]).sample().twice())
        status = server.status()
    finally:
        server.ask("TestUndoPatches")
    quick, slow = (worker["sent_bytes"] for worker in status["workers"])
    assert status["split"]["speeds"] == [1.6, 0.4] and (axis == "ulysses" or patch or quick > 2 * slow)


def test_the_run_cache_follows_a_change_of_conditioning(server):
    """The negative prompt ends early, so the first calls have both prompts and the later ones only one."""
    case = replace(CASES[WAN], text_tokens=(17, 17))

    def flow():
        built = Workflow(server, case, STOCK)
        built.negative = built.add("ConditioningSetTimestepRange", conditioning=built.negative, start=0.0, end=0.6)
        return built

    expected = flow().sample(steps=6).run()
    assert all(distance(each, expected) < TOLERANCE for each in flow().apply(TWO).sample(steps=6).twice())
    assert left_out(server) == {}


@pytest.mark.parametrize("config", [{"ulysses_degree": 2, "fsdp_degree": 2}, {"tensor_parallel_degree": 2}])
@pytest.mark.parametrize(("case", "blocks"), [(WAN, 2), ("flux_schnell", 4)])
def test_a_later_step_replays_every_block(server, case, blocks, config):
    Workflow(server, case, STOCK).lora(lora(CASES[case].model)).apply(config).sample(steps=3).run()
    assert server.status()["way"]["replayed_blocks"] == blocks


@pytest.mark.slow
@pytest.mark.parametrize("case", [WAN, "flux_dev"])
def test_cudagraphs_on_the_cpu_go_through_their_buffers_and_say_that_there_are_none(cpu_server, case):
    server = cpu_server
    flow = Workflow(server, case, STOCK).apply(TWO).patch("TorchCompileModel", backend="cudagraphs").sample(steps=4)
    assert distance(flow.run(), Workflow(server, case, STOCK).sample(steps=4).run()) < TOLERANCE
    assert left_out(server)["TorchCompileModel"] == "CUDA graphs cannot be used with the CPU"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_patched_sharded_blocks_are_compiled_once_for_any_seed_and_lora(cpu_server):
    server, name, graphs = cpu_server, cpu_server.lora_file(lora(WAN)), []
    for seed, strength in ((5, 1.0), (6, 0.5)):
        stock, ours = (
            Workflow(server, WAN, config).lora(name, strength).patch("TestBlockForward")
            for config in (STOCK, TWO | {"fsdp_degree": 2})
        )
        ours.patch("TorchCompileModel", backend="inductor")
        assert distance(ours.sample(seed=seed).run(), stock.sample(seed=seed).run()) < TOLERANCE
        assert "TorchCompileModel" not in left_out(server)
        graphs += [worker["compiled_graphs"] for worker in server.status()["workers"]]
    assert graphs[0] and graphs[:2] == graphs[2:]
