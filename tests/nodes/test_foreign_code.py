"""Other packs' code gives stock's result wherever it keeps its state, and what cannot is caught by the check."""

import functools
import re

import pytest
import torch

from support.cases import AXES, TOLERANCE, distance
from support.comfy import PromptError
from support.loras import lora
from support.models import write_model
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = AXES["ulysses"]
WAN = "wan_t2v"
CHECKED = "the workers give stock's result"
ON_THE_WORKERS = [
    "TestHalvesMask",
    "TestAddsIntoOwnTensor",
    "TestRollsMask",
    "TestKeepsRow",
    "TestKeepsArrayRow",
    "TestSetsData",
    "TestCollectsCaches",
    "TestLoopsOverSet",
    "TestDrawsInHook",
    "TestChangesTable",
    "TestReplacesGelu",
    "TestSwapsTorchFunctions",
    "TestChangesCodeInPlace",
    "TestReadsLibraryGlobal",
    "TestCallsLibraryThatReadsItsGlobal",
    "TestCountsInLibrary",
    "TestReadsEnvironment",
    "TestKeysById",
    "TestGlobalHook",
]
# These keep no state, so every block is replayed.
IN_BLOCKS = ["TestBlockForward", "TestFeedForwardInParts", "TestForwardHook", "TestSparseAttention", "TestOwnKernel"]
# And the reason that is given.
AS_STOCK = {
    "TestUpdatesCacheThenLocks": "a thread's lock",
    "TestUnderMode": "a patch that takes over",
    "TestDiffersByWorker": "does not do the same in every worker",
}


@functools.cache
def unpatched(server, case=WAN):
    return Workflow(server, case, STOCK).sample().run()


def twice(server, flow, trusts=True):
    """Two prompts' results. With `trusts` the check against stock is off, so that it can hide nothing."""
    results = []
    for _ in range(2):
        server.ask("TestForgetVerdicts", trusts=trusts)
        try:
            results.append(flow.again())
        finally:
            server.ask("TestUndoPatches")
    return results


def check(server, build, engine="comfyui", case=WAN, files=(None, None), trusts=True):
    expected = twice(server, build(Workflow(server, case, STOCK, files[0])).sample())
    assert distance(expected[0], unpatched(server, case)) > 10 * TOLERANCE
    found = twice(server, build(Workflow(server, case, TWO, files[1])).sample(), trusts)
    way = server.status()["way"]
    assert max(map(distance, found, expected)) < TOLERANCE, way
    assert way["engine"] == engine, way
    return way


@pytest.mark.parametrize("node", ON_THE_WORKERS)
def test_the_workers_are_right_by_themselves(server, node):
    check(server, lambda flow: flow.patch(node))


@pytest.mark.rotating("patches recorded")
@pytest.mark.parametrize("node", [*ON_THE_WORKERS, *IN_BLOCKS])
def test_blocks_are_recorded_for_compiling_only_where_that_gives_the_same(server, node):
    """With sharded weights there is no CUDA graph, so the recordings are replayed as they are."""
    expected = twice(server, Workflow(server, WAN, STOCK).patch(node).sample())
    flow = Workflow(server, WAN, TWO | {"fsdp_degree": 2}).patch("TorchCompileModel", backend="cudagraphs")
    assert max(map(distance, twice(server, flow.patch(node).sample()), expected)) < TOLERANCE
    way = server.status()["way"]
    assert way["engine"] == "comfyui" and (node not in IN_BLOCKS or "own code" not in str(way["left_out"])), way


@pytest.mark.parametrize("node", AS_STOCK)
def test_what_they_cannot_follow_runs_as_stock(server, node):
    assert AS_STOCK[node] in check(server, lambda flow: flow.patch(node), "stock")["reason"]


def test_a_few_changes_among_many_tensors(server):
    check(server, lambda flow: flow.patch("TestHoldsMuch", tensors=600))


def test_a_changed_constant_of_comfyuis(server):
    skip_unless_host_has("minimax")
    check(server, lambda flow: flow.patch("TestChangesConstant"), case="minimax_t2v")


@pytest.mark.parametrize("which", ["server", "static_server"])
def test_replaced_lora_code_and_its_undoing(request, which):
    server = request.getfixturevalue(which)
    name = server.lora_file(lora(WAN))
    check(server, lambda flow: flow.lora(name).patch("TestReplacesLoraCode"))
    ours, stock = (Workflow(server, WAN, each).lora(name, 0.9).sample().run() for each in (TWO, STOCK))
    assert distance(ours, stock) < TOLERANCE and server.status()["way"]["engine"] == "comfyui"


def own_files(server):
    return [write_model(WAN, server.models / server.new_name().replace("pt", "safetensors")).name for _ in range(2)]


@pytest.mark.parametrize("how", ["in place", "held", "by its data", "in a hook"])
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.sampled
def test_a_weight_that_is_scaled_during_sampling(static_server, how, has_lora):
    name = static_server.lora_file(lora(WAN)) if has_lora else None

    def run(config, file):
        flow = Workflow(static_server, WAN, config, file).lora(name).patch("TestScalesWeight", how=how).sample()
        try:
            return flow.twice()
        finally:
            static_server.ask("TestUndoPatches")

    ours, stock = map(run, (TWO, STOCK), own_files(static_server))
    assert max(map(distance, ours, stock)) < TOLERANCE < distance(stock[0], unpatched(static_server)) / 10


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_weight_that_is_scaled_through_an_earlier_view(cpu_server, is_applied):
    """On a GPU, stock leaves such a view behind when it loads the model."""

    def run(config, file):
        flow = Workflow(cpu_server, WAN, STOCK if is_applied else config, file)
        flow.patch("TestScalesWeight", how="through an earlier view")
        return (flow.apply(config) if is_applied and config else flow).sample().twice()

    ours, stock = map(run, (TWO, STOCK), own_files(cpu_server))
    assert max(map(distance, ours, stock)) < TOLERANCE < distance(*stock) / 10


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_few_values_of_a_weight_change_between_prompts(static_server, is_applied):
    def run(config, file):
        flow = Workflow(static_server, WAN, STOCK if is_applied else config, file)
        return (flow.apply(config) if is_applied and config else flow).patch("TestChangesEightValues").sample().twice()

    stock, ours = map(run, (STOCK, TWO), own_files(static_server))
    assert max(map(distance, ours, stock)) < TOLERANCE < distance(*stock) / 10
    assert static_server.status()["way"]["engine"] == "comfyui"


@pytest.mark.sampled
@pytest.mark.parametrize("trusts", [False, True])
@pytest.mark.parametrize("which", ["server", "static_server"])
@pytest.mark.parametrize("is_applied", [False, True])
def test_a_layer_with_a_lora_that_a_node_moves_to_the_gpu(request, is_applied, which, trusts):
    server = request.getfixturevalue(which)
    name = server.lora_file(lora(WAN))

    def run(config, file):
        flow = Workflow(server, WAN, STOCK if is_applied else config, file).lora(name).patch("TestMovesLayer")
        return twice(server, (flow.apply(config) if is_applied and config else flow).sample(), trusts)

    stock, ours = map(run, (STOCK, TWO), own_files(server))
    assert max(map(distance, ours, stock)) < TOLERANCE
    assert server.status()["way"]["engine"] == "comfyui"


@pytest.mark.parametrize("trusts", [False, True])
@pytest.mark.parametrize("node", ["TestDrawsInHook", "TestAddsIntoOwnTensor"])
def test_variations_take_turns_under_a_hook_with_state(server, node, trusts):
    stock = Workflow(server, WAN, STOCK).patch(node)
    stock.sample(seed=stock.add("TestStepList", first=5, second=6))
    stock.latent = stock.add("TestBatchList", latent=stock.latent)
    ours = Workflow(server, WAN, STOCK).patch(node).apply(AXES["data"]).sample("ParallelDiTSampler", variations=2)
    assert max(map(distance, twice(server, stock), twice(server, ours, trusts))) < TOLERANCE


def test_code_that_disagrees_runs_as_stock_from_then_on(server):
    way = check(server, lambda flow: flow.patch("TestKnowsItsProcess", gain=1.01), "stock", trusts=False)
    assert "gave another result" in way["reason"] and "TestKnowsItsProcess" in way["node"]
    Workflow(server, WAN, TWO).patch("TestKnowsItsProcess", gain=1.0).sample().run()
    assert server.status()["way"]["engine"] == "stock"
    server.ask("TestForgetVerdicts", trusts=False)
    with pytest.raises(PromptError, match=r"gave another result .* TestKnowsItsProcess .*turn off strict"):
        Workflow(server, WAN, TWO | {"strict": True}).patch("TestKnowsItsProcess", gain=1.5).sample().run()
    assert distance(Workflow(server, WAN, TWO | {"strict": True}).sample().run(), unpatched(server)) < TOLERANCE


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_in_half_precision_the_check_tells_rounding_from_a_fault(server, dtype):
    for gain, engine in ((1.0, "comfyui"), (1.5, "stock")):
        server.ask("TestForgetVerdicts", trusts=False)
        flow = Workflow(server, WAN, AXES["ring"] | {"exchange_8bit": True}).patch("ModelComputeDtype", dtype=dtype)
        flow.patch("TestKnowsItsProcess", gain=gain).sample(steps=2).run()
        assert server.status()["way"]["engine"] == engine


def test_after_a_check_the_model_is_back_on_the_workers(server):
    """Dynamic VRAM moves LTX's top-level weights to the GPU for good."""
    skip_unless_host_has("ltx")
    server.ask("TestForgetVerdicts", trusts=False)
    flow = Workflow(server, "ltx23_i2v", TWO)
    plain = flow.model
    flow.patch("TestIdleForward").sample(steps=1).sample(model=plain, steps=1).run()
    assert server.status()["way"]["engine"] == "comfyui"


def test_code_is_checked_once_and_stock_nodes_never(server):
    def checks(flow):
        start = len(server.log())
        flow.sample().twice()
        assert server.status()["way"]["engine"] == "comfyui"
        return server.log()[start:].count(CHECKED)

    server.ask("TestForgetVerdicts", trusts=False)
    assert checks(Workflow(server, WAN, TWO).patch("TestBlockClosure")) == 1
    assert checks(Workflow(server, WAN, STOCK).patch("TestBlockClosure").apply(TWO)) == 0
    layers = {"double_layers": "1", "single_layers": "", "start_percent": 0.0, "end_percent": 1.0}
    assert checks(Workflow(server, WAN, STOCK).apply(TWO).patch("SkipLayerGuidanceDiTSimple", **layers)) == 0


def test_what_a_patch_logs_and_prints_is_shown_once_with_its_values(server):
    def said(config):
        server.ask("TestForgetVerdicts", trusts=False)
        Workflow(server, WAN, config).patch("TestTalks", tag=(tag := f"<{server.new_name()}>")).sample().run()
        return re.findall(rf"{tag} (\w+(?: tensor\(\[[7., ]*)?)", server.log())

    stock = said(STOCK)
    assert said(TWO) == stock and len(stock) == 6 and "7., 7." in stock[1]
    assert server.status()["way"]["engine"] == "comfyui"


@pytest.mark.parametrize("how", ["appends", "saves"])
def test_a_file_is_written_once(server, how):
    Workflow(server, WAN, TWO).patch("TestWritesFiles", name=(name := server.new_name()), how=how).sample().run()
    files = sorted((server.folder / "output" / name).iterdir())
    written = [each.read_text() if how == "appends" else torch.load(each) for each in files]
    assert written == (["a line\n" * 2] if how == "appends" else [2, 3])
    assert "a patch that changes a file" in server.status()["way"]["reason"]
