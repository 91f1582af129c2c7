"""Sage, a step cache, a LoRA and compiling together, and other packs' sparse attention, under the exact splits."""

import shutil

import pytest

from support.cases import AXES, TOLERANCE, distance
from support.comfy import PromptError, Server
from support.faults import Faults
from support.loras import lora
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = AXES["ulysses"]
SPLITS = {
    **{name: AXES[name] for name in ("ulysses", "ring", "cfg", "tensor")},
    "sharded": TWO | {"fsdp_degree": 2},
    **{name: TWO | {"exchange": name} for name in ("keys", "hidden", "recompute")},
    "planned": {"ulysses_degree": 0},
}
PARTS = ("sage", "cache", "lora")


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacking")
    with Server(folder, gpus=0, environment=Faults(folder).environment | {"TEST_SAGE": "1"}) as server:
        name = server.lora_file(lora("wan_t2v"))

        def run(config, parts=PARTS):
            usual = {"ulysses_degree": 1, "attention_kernel": "sage" if "sage" in parts else "auto"}
            flow = Workflow(server, "wan_t2v", usual | config)
            flow.lora(name if "lora" in parts else None)
            if "cache" in parts:
                flow.patch("ParallelDiTStepCache", threshold=0.9)
            if "compile" in parts:
                flow.patch("TorchCompileModel", backend="inductor")
            return flow.sample(steps=6).run()

        expected = run({})
        for part in PARTS:
            assert distance(run({}, set(PARTS) - {part}), expected) > 5 * TOLERANCE, f"a dropped {part} would pass"
        yield server, run, expected


@pytest.mark.parametrize("split", SPLITS)
def test_sage_a_step_cache_and_a_lora_give_under_any_exact_split_what_one_worker_gives(stacked, split):
    _, run, expected = stacked
    assert distance(run(SPLITS[split]), expected) < TOLERANCE


@pytest.mark.rotating("Inductor")
@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
@pytest.mark.parametrize("split", [each for each in SPLITS if each not in ("hidden", "recompute")])
def test_they_give_the_same_when_compiled(stacked, split):
    server, run, expected = stacked
    assert distance(run(SPLITS[split], (*PARTS, "compile")), expected) < TOLERANCE
    assert server.status()["workers"][0]["compiled_graphs"]


def test_compiling_and_an_exchange_of_the_hidden_state_are_named_as_a_pair(stacked):
    with pytest.raises(PromptError, match="exchange is hidden, which cannot be used with TorchCompileModel"):
        stacked[1](SPLITS["hidden"], ["compile"])


@pytest.mark.parametrize("patch", ["TestSparseAttention", "TestOwnKernel"])
def test_another_packs_attention_sees_the_whole_sequence_with_a_lora(stacked, patch):
    server, name = stacked[0], stacked[0].lora_file(lora("wan_t2v"))
    expected = Workflow(server, "wan_t2v", STOCK).lora(name).patch(patch).sample().run()
    assert distance(Workflow(server, "wan_t2v", STOCK).lora(name).sample().run(), expected) > 100 * TOLERANCE
    for split in ("ulysses", "keys", "ring"):
        ours = Workflow(server, "wan_t2v", SPLITS[split]).lora(name).patch(patch).sample().run()
        assert distance(ours, expected) < TOLERANCE and server.status()["way"]["engine"] == "comfyui"
