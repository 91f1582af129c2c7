"""TorchCompileModel, the lossy nodes and the profile switch, in a real server."""

import json
import shutil
from dataclasses import replace

import pytest

from support.cases import CASES, TOLERANCE, distance
from support.comfy import PromptError
from support.loras import lora
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}
STEPS = {"steps": 6}
FAST = {"n_calib": 2, "window_size": 8}


def sampled(server, config, node=None, case="wan_t2v", sampling=STEPS, **inputs):
    flow = Workflow(server, case, config)
    return (flow.patch(node, **inputs) if node else flow).sample(**sampling).run()


@pytest.mark.rotating("Inductor")
@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
@pytest.mark.slow
def test_compiled_sharded_blocks_match_stock_and_compile_once_for_any_seed_prompt_and_lora(cpu_server):
    server = cpu_server
    name, graphs = server.lora_file(lora("wan_t2v")), []
    for seed, text_tokens, strength in ((5, 5, 1.0), (6, 9, 1.0), (7, 79, 0.5), (8, 3, 0)):
        case = replace(CASES["wan_t2v"], text_tokens=(text_tokens,) * 2)
        stock, ours = (
            Workflow(server, case, config).lora(name, strength) for config in (STOCK, TWO | {"fsdp_degree": 2})
        )
        ours.patch("TorchCompileModel", backend="inductor")
        assert distance(ours.sample(seed=seed).run(), stock.sample(seed=seed).run()) < TOLERANCE
        graphs += [worker["compiled_graphs"] for worker in server.status()["workers"]]
    assert graphs[0] > 0 and graphs == graphs[:1] * 8


@pytest.mark.slow
def test_cudagraphs_on_the_cpu_gives_the_same_result_and_says_that_it_has_none(cpu_server):
    server = cpu_server
    assert distance(sampled(server, TWO, "TorchCompileModel", backend="cudagraphs"), sampled(server, STOCK)) < TOLERANCE
    assert "CUDA graphs cannot be used with the CPU" in server.log()
    sampled(server, TWO)
    assert server.status()["plan"]["compile"] is None


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("node", "exact", "lossy"),
    [
        ("ParallelDiTStepCache", {"threshold": 0}, {"threshold": 0.9}),
        (
            "ParallelDiTStepCache",
            {"method": "attention_broadcast", "end_percent": 0.15},
            {"method": "attention_broadcast"},
        ),
        ("ParallelDiTFastAttention", FAST | {"threshold": 0}, FAST | {"threshold": 2}),
    ],
)
@pytest.mark.parametrize(("case", "sampler"), [("wan_t2v", "euler"), ("flux_schnell", "heun"), ("ltx23_i2v", "euler")])
def test_a_lossy_node_is_exact_when_idle_and_otherwise_the_same_on_any_split(server, node, exact, lossy, case, sampler):
    skip_unless_host_has(case)
    options = {"case": case, "sampling": STEPS | {"sampler_name": sampler}}
    right, ours = sampled(server, STOCK, **options), sampled(server, TWO, node, **options, **lossy)
    assert distance(sampled(server, TWO, node, **options, **exact), right) < TOLERANCE
    assert TOLERANCE < distance(ours, right) < 2
    assert distance(sampled(server, {"use_cfg_parallel": True}, node, **options, **lossy), ours) < TOLERANCE


def test_a_calibration_is_made_once_serves_every_variation_and_is_made_again_for_a_lora(server):
    def run(sampler="KSampler", tensors=None, **changes):
        before = server.log().count("calibrating fast attention")
        flow = Workflow(server, "wan_t2v", {"data_parallel_degree": 2}).lora(tensors)
        result = flow.patch("ParallelDiTFastAttention", **FAST, threshold=2).sample(sampler, steps=4, **changes).run()
        return result[0], server.log().count("calibrating fast attention") - before

    both, first = run("ParallelDiTSampler", variations=2)
    assert server.status()["split"]["teams"] == 2
    second, again = run(seed=6)
    assert (first, again, run(tensors=lora("wan_t2v"))[1]) == (1, 0, 1)
    assert distance(both[1:], second) < TOLERANCE


@pytest.mark.parametrize(
    ("node", "config", "message"),
    [
        ("ParallelDiTStepCache", STOCK, "Load its model with a Parallel DiT loader"),
        ("ParallelDiTFastAttention", {"ring_degree": 2}, "Set ring_degree to 1"),
        ("ParallelDiTStepCache", {"pipefusion_parallel_degree": 2}, "cannot be used with PipeFusion"),
    ],
)
def test_a_lossy_node_is_never_ignored(server, node, config, message):
    with pytest.raises(PromptError, match=message):
        Workflow(server, "wan_t2v", config).patch(node).sample("ParallelDiTSampler").run()


def test_the_profile_switch_writes_one_trace_and_the_run_ends_with_one_line(server):
    before = server.log().count("waiting on the link")
    sampled(server, TWO | {"use_profiler": True})
    (trace,) = (server.folder / "output" / "parallel_dit").iterdir()
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {0, 1}
    assert server.log().count("waiting on the link") == before + 1
    assert "6 step(s) at" in server.log().rpartition("got prompt")[2]
