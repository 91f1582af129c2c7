"""ComfyUI's own int8 and sparse attention, through its real call sites, with stand-ins for only the kernels."""

import json

import pytest

from support.cases import TOLERANCE, distance
from support.comfy import FP32, Server
from support.workflow import STOCK, Workflow, host_is_old

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = {"ulysses_degree": 2}
INT8 = {"attention": "comfy kitchen attention"}


def with_kernels(folder, *flags):
    if host_is_old():
        pytest.skip("comfy-kitchen's attention needs ComfyUI 0.33")
    return Server(folder, *FP32, *flags, environment={"TEST_KITCHEN": str(folder / "calls")})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with with_kernels(tmp_path_factory.mktemp("kernels")) as server:
        yield server


def compared(server, case, config, change):
    """The sizes that the kernels were given by stock and by the workers, each as (name, heads, queries, keys)."""
    sizes, path = [], server.folder / "calls"
    flows = [Workflow(server, case, each) for each in (STOCK, config)]
    for flow in flows:
        change(flow)
        flow.sample()
    expected = flows[0].run()
    assert distance(flows[1].run(), expected) < TOLERANCE
    for flow in flows:
        path.write_text("")
        assert distance(flow.again(), expected) < TOLERANCE
        calls = list(map(json.loads, path.read_text().splitlines()))
        sizes.append({tuple(each[1:]) for each in calls if (each[0] == server.process.pid) == (flow is flows[0])})
    assert server.status()["way"]["engine"] == "comfyui"
    return sizes


def check_wan(stock, ours):
    """Self-attention has all the tokens of some heads, and cross-attention some of the tokens of all."""
    _, heads, tokens, _ = next(each for each in stock if each[2] == each[3])
    assert {each[0] for each in ours} == {each[0] for each in stock}
    for _, own_heads, queries, keys in ours:
        assert (own_heads < heads, queries == tokens) == (keys == tokens,) * 2


@pytest.mark.parametrize("config", [TWO, TWO | {"exchange": "keys"}, {"ulysses_degree": 1, "ring_degree": 2}], ids=str)
def test_the_backend_nodes_int8_attention_has_all_the_tokens_of_a_workers_heads(server, config):
    check_wan(*compared(server, "wan_t2v", config, lambda flow: flow.patch("ModelAttentionBackend", **INT8)))
    assert server.status()["way"]["replayed_blocks"]


@pytest.mark.parametrize("case", ["flux_dev", "minimax_t2v"])
def test_int8_attention_gets_joined_streams_in_their_order(server, case):
    assert compared(server, case, TWO, lambda flow: flow.patch("ModelAttentionBackend", **INT8))[1]


def test_the_flag_reaches_the_workers_and_the_planner_knows_the_kernels_rate(tmp_path):
    with with_kernels(tmp_path, "--use-ck-attention") as server:
        check_wan(*compared(server, "wan_t2v", TWO, lambda flow: None))
        flow = Workflow(server, "wan_t2v", TWO).sample(seed=9)
        flow.add("TestAttentionTime", model=flow.model, latent=flow.latent, name="time")
        flow.run()
        assert 0 < server.download("time") != 1


def test_sparse_attention_leaves_cross_attention_to_the_usual_kernel_on_a_workers_own_tokens(server):
    def change(flow):
        flow.patch("TestSparseOverride")

    check_wan(*compared(server, "wan_t2v", TWO, change))
    assert server.status()["way"]["gathers_in_a_block"] == 0


@pytest.mark.parametrize("is_tiled", [False, True])
def test_minimaxs_chunked_producer_keeps_its_statistics_from_step_to_step(server, is_tiled):
    stock, ours = compared(server, "minimax_t2v", TWO, lambda flow: flow.patch("TestSparseProducer", is_tiled=is_tiled))
    assert {each[2:] for each in ours} == {each[2:] for each in stock}
    assert max(each[1] for each in ours) < min(each[1] for each in stock)
    assert is_tiled or server.status()["way"]["gathers_in_a_block"] == 0
