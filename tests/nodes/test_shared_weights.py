"""However a model is loaded, RAM holds it once."""

import psutil
import pytest

from support.cases import TOLERANCE, distance
from support.comfy import PromptError
from support.loras import lora
from support.models import write_deep_wan
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = {"ulysses_degree": 2}
FP8 = "fp8_e4m3fn"


def merged(server, file, config):
    flow = Workflow(server, "wan_t2v", STOCK, file)
    flow.model = flow.add("ModelMergeSimple", model1=flow.model, model2=flow.load(file, FP8), ratio=0.5)
    return flow


WAYS = {
    "applied": lambda server, file, config: Workflow(server, "wan_t2v", STOCK, file),
    "applied in fp8": lambda server, file, config: Workflow(server, "wan_t2v", STOCK, file, FP8).in_fp32(),
    "converted": lambda server, file, config: Workflow(server, "wan_t2v", config, file, FP8).in_fp32(),
    "merged": merged,
}


def flow_of(server, way, file, config):
    flow = WAYS[way](server, file, config)
    return (flow.apply(config) if config and way != "converted" else flow).sample(steps=1, cfg=1.0)


def bytes_received(server):
    return sum(psutil.Process(pid).io_counters().read_chars for pid in server.pids())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("which", ["server", "static_server"])
def test_no_weights_go_through_the_workers_pipes(request, which, way):
    server = request.getfixturevalue(which)
    path = write_deep_wan(server.models / f"{way}.safetensors", blocks=12)
    expected = flow_of(server, way, path.name, STOCK).settled()
    Workflow(server, "wan_t2v", TWO).sample(steps=1).run()
    before = bytes_received(server)
    assert all(distance(each, expected) < TOLERANCE for each in flow_of(server, way, path.name, TWO).twice())
    assert server.status()["way"]["engine"] == "comfyui"
    assert bytes_received(server) - before < path.stat().st_size / 5
    mapped = {each.path for each in psutil.Process(server.pids()[1]).memory_maps() if each.rss > 2**22}
    assert any("memfd:parallel-dit" in each for each in mapped) == (which == "static_server")
    assert distance(flow_of(server, way, path.name, STOCK).settled(), expected) == 0


def test_a_stock_sampler_on_the_same_model_finds_its_weights_as_they_were(static_server):
    def run(config):
        flow = Workflow(static_server, "wan_t2v", STOCK)
        plain, patched = flow.model, flow.lora(name).model
        (flow.apply(config) if config else flow).sample(steps=1)
        for model in (plain, flow.model, patched):
            flow.sample(model=model, steps=1, denoise=0.6)
        return flow.twice()

    name = static_server.lora_file(lora("wan_t2v"))
    assert all(distance(*each) < TOLERANCE for each in zip(run(TWO), run(STOCK), strict=True))


def test_too_little_ram_is_said_before_it_is_taken(static_server):
    Workflow(server := static_server, "wan_t2v", TWO).sample(steps=1).run()
    flow = flow_of(server, "converted", write_deep_wan(server.models / "large.safetensors").name, TWO)
    server.ask("TestLittleRam", gigabytes=0.01)
    try:
        with pytest.raises(PromptError, match=r"copy of large.safetensors takes \d\d MB of RAM, and \d+ MB is left"):
            flow.run()
    finally:
        server.ask("TestUndoPatches")
    assert flow.again()
