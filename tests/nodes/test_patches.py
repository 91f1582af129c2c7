"""However another pack changes the model, the result is stock's, and the workers run it if they can."""

import functools

import pytest

from support.cases import AXES, TOLERANCE, distance
from support.models import write_model
from support.workflow import SAMPLING, STOCK, Workflow

pytestmark = pytest.mark.comfyui

TWO = AXES["ulysses"]
WAN, FLUX = "wan_t2v", "flux_dev"
ENGINES = {
    "TestUnreadOptions": "comfyui",
    "TestReadWeights": "comfyui",
    "TestWrapTransformer": "comfyui",
    "TestBlockClosure": "comfyui",
    # It writes through a view that had to be gathered.
    "TestBlockWritesInPlace": "stock",
    "TestBlockDrawsNoise": "comfyui",
    "TestNamesItsGpu": "comfyui",
    "TestSparseAttention": "comfyui",
    "TestAttentionByHead": "comfyui",
    "TestBlockForward": "comfyui",
    "TestAttentionForward": "comfyui",
    "TestFeedForwardInParts": "comfyui",
    "TestModelForward": "comfyui",
    "TestClassAsObjectPatch": "comfyui",
    "TestModuleAsObjectPatch": "comfyui",
    "TestForwardHook": "comfyui",
    "TestForwardPreHook": "comfyui",
    "TestPatchComfyClass": "comfyui",
    "TestPatchComfyFunction": "comfyui",
    "TestSwapBlocksInWrapper": "comfyui",
    "TestSetMethodWhileSampling": "comfyui",
}
FOR_FLUX = ["TestAttentionClosures", "TestOwnWeights"]
FOR_GOOD = ["TestSetMethod", "TestSetAttribute", "TestSetModule", "TestSetClass"]


@pytest.fixture(scope="module")
def unpatched(server):
    return functools.cache(lambda case: Workflow(server, case, STOCK).sample().run())


def run(server, flow):
    try:
        return flow.run()
    finally:
        server.ask("TestUndoPatches")


@pytest.fixture
def check(server, unpatched):
    """Checks that a workflow matches stock on that engine, and that the next one is free of its patch."""

    def compare(build, engine, case=WAN, file=None):
        expected = run(server, build(Workflow(server, case, STOCK, file)))
        assert distance(expected, unpatched(case)) > 10 * TOLERANCE
        assert distance(run(server, build(Workflow(server, case, TWO, file))), expected) < TOLERANCE
        way = server.status()["way"]
        assert way["engine"] == engine, way
        assert distance(Workflow(server, case, TWO).sample().run(), unpatched(case)) < TOLERANCE
        assert server.status()["way"]["engine"] == "comfyui"
        return way

    return compare


def own_file(server, node):
    """For a node that changes the modules for good, which ComfyUI would hand to the next workflow."""
    return write_model(WAN, server.models / f"{node}.safetensors").name


@pytest.mark.parametrize("node", ENGINES)
def test_a_patch_matches_stock(check, node):
    check(lambda flow: flow.patch(node).sample(), ENGINES[node])


@pytest.mark.parametrize("node", FOR_FLUX)
def test_a_patch_on_joined_text_and_image_tokens_matches_stock(check, node):
    check(lambda flow: flow.patch(node).sample(), "comfyui", FLUX)


@pytest.mark.parametrize("node", FOR_GOOD)
def test_a_change_to_the_modules_matches_stock_and_leaves_the_file_alone(server, check, node):
    path = server.models / own_file(server, node)
    before = path.read_bytes()
    check(lambda flow: flow.patch(node).sample(), "comfyui", file=path.name)
    assert path.read_bytes() == before


@pytest.mark.parametrize(("node", "engine"), [("TestWriteWeight", "comfyui"), ("TestCopyOfModel", "stock")])
def test_a_write_to_the_weights_or_a_copy_of_them_matches_stock_and_leaves_the_file_alone(static_server, node, engine):
    path = static_server.models / own_file(static_server, node)
    before, plain = path.read_bytes(), Workflow(static_server, WAN, STOCK).sample().run()
    stock, ours = (Workflow(static_server, WAN, each, path.name).patch(node).sample().run() for each in (STOCK, TWO))
    assert distance(ours, stock) < TOLERANCE < distance(plain, stock) / 10
    assert static_server.status()["way"]["engine"] == engine
    assert path.read_bytes() == before


def test_a_node_may_call_a_layer_before_any_sampling(server, check):
    file = own_file(server, "TestCallLayer")
    check(lambda flow: flow.patch("TestCallLayer", conditioning=flow.negative).sample(), "comfyui", file=file)


@pytest.mark.parametrize("node", ["TestCacheInGlobal", "TestCacheInClosure", "TestCacheOnModule"])
def test_a_cache_measures_and_decides_as_in_stock_over_two_samplings(server, check, node):
    names, file = [], own_file(server, node) if node == "TestCacheOnModule" else None

    def build(flow):
        names.append(server.new_name())
        return flow.patch(node, threshold=0.3, name=names[-1]).sample(steps=4).sample(steps=4)

    check(build, "comfyui", file=file)
    (stock_hits, stock_drifts), (hits, drifts) = (zip(*server.download(name), strict=True) for name in names)
    assert 0 < sum(stock_hits) < len(stock_hits) - 3
    assert hits == stock_hits
    assert drifts == pytest.approx(stock_drifts, rel=10 * TOLERANCE)


def test_a_guider_may_switch_a_patch_between_calls(check):
    def build(flow):
        prompts = {"positive": flow.positive, "negative": flow.negative}
        flow.latent = flow.add(
            "SamplerCustomAdvanced",
            noise=flow.add("RandomNoise", noise_seed=5),
            guider=flow.add("TestSwitchingGuider", model=flow.model, cfg=SAMPLING["cfg"], **prompts),
            sampler=flow.add("KSamplerSelect", sampler_name="euler"),
            sigmas=flow.add("BasicScheduler", model=flow.model, scheduler="simple", steps=3, denoise=1.0),
            latent_image=flow.latent,
        )
        return flow

    check(build, "comfyui")


def test_a_patch_that_holds_a_lock_runs_as_stock_with_a_warning(server, check):
    start = len(server.log())
    way = check(lambda flow: flow.patch("TestHoldsLock").sample(), "stock")
    assert "TestHoldsLock" in way["node"]
    assert way["reason"] in server.log()[start:]
    assert "TestHoldsLock" in server.log()[start:]


def test_a_patch_that_holds_an_open_file_runs_as_stock_and_writes_to_it(server, check):
    names = []

    def build(flow):
        names.append(server.new_name())
        return flow.patch("TestHoldsFile", name=names[-1]).sample()

    assert "TestHoldsFile" in check(build, "stock")["node"]
    stock, ours = ((server.folder / "output" / name).read_text() for name in names)
    assert ours == stock == "2 175 256\n" * 3
