"""A large card beside a small one, with real capacities: the model, its text encoder, and running out of memory."""

import re

import pytest

from support import stand_ins
from support.cases import TOLERANCE, distance
from support.comfy import FP32, PromptError, Server
from support.loras import lora
from support.models import write_deep_wan
from support.virtual_gpu.machine import GB
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

MB, TWO, AUTOMATIC = 2**20, {"ulysses_degree": 2}, {"ulysses_degree": 0}
# What a worker leaves alone. With --reserve-vram 0, ComfyUI wants 20 MB more than that free beside a model.
RESERVED = 800
MODEL = "deep.safetensors"


@pytest.fixture(scope="module")
def machine(tmp_path_factory, faults):
    """Its model has 105 MB."""
    flags, variables = (*FP32, "--reserve-vram", "0"), faults.environment | {"TEST_AS_IF_FULL_SIZE": "1"}
    with Server(tmp_path_factory.mktemp("unequal"), *flags, environment=variables) as server:
        write_deep_wan(server.models / MODEL)
        yield server


@pytest.fixture
def server(machine, faults):
    yield machine
    faults.clear()
    machine.gpus.resize([24 * GB] * 2)
    machine.ask("TestUndoPatches")


def with_rooms(server, *megabytes):
    """What ComfyUI's allocator keeps for itself is added."""
    server.free(lambda: not any(server.ask("TestLoadedBytes")), unload_models=True)
    own = server.gpus.used(server.process.pid)
    server.gpus.resize([(RESERVED + each) * MB + used for each, used in zip(megabytes, own, strict=True)])


def held(server):
    return [each["weight_bytes"] / MB for each in server.status()["workers"]]


def placement(server):
    assert server.status()["way"]["engine"] == "comfyui"
    return server.status()["models"][-1]["placement"]


def sampled(server, config, name, patch=None):
    flow = Workflow(server, "wan_t2v", config, MODEL).lora(name)
    return (flow.patch(patch) if patch else flow).sample()


@pytest.fixture(scope="module")
def with_lora(machine):
    name = machine.lora_file(lora("wan_t2v"))
    return name, {patch: sampled(machine, STOCK, name, patch).settled() for patch in (None, "TestBlockClosure")}


@pytest.mark.parametrize(
    ("kind", "rooms", "patch"),
    [
        ("whole", (200, 45), None),
        ("whole", (45, 200), "TestBlockClosure"),
        ("sharded", (105, 50), None),
        ("sharded", (50, 105), "TestBlockClosure"),
        ("stages", (125, 70), None),
        ("alone", (30, 200), None),
        ("alone", (30, 200), "TestBlockClosure"),
    ],
)
def test_each_placement_gives_stocks_result_within_the_cards(server, with_lora, kind, rooms, patch):
    server.ask("TestPlacements", kinds=kind)
    with_rooms(server, *rooms)
    for each in sampled(server, AUTOMATIC, with_lora[0], patch).twice():
        assert distance(each, with_lora[1][patch]) < TOLERANCE
    found, large = placement(server), rooms.index(max(rooms))
    assert found["kind"] == kind and found["offloaded"][large] == 0
    assert bool(found["offloaded"][1 - large]) == (kind == "whole")
    assert sum(held(server)) > 95 and held(server)[1 - large] < min(rooms)
    assert (held(server)[1 - large] == 0) == (kind == "alone")


def test_under_a_patch_the_planner_takes_no_stages(server, with_lora):
    server.ask("TestPlacements", kinds="stages sharded")
    with_rooms(server, 105, 50)
    ours = sampled(server, AUTOMATIC, with_lora[0], "TestBlockClosure").run()
    assert distance(ours, with_lora[1]["TestBlockClosure"]) < TOLERANCE and placement(server)["kind"] == "sharded"


def test_the_placement_follows_another_programs_memory_from_prompt_to_prompt(server, with_lora):
    flow, kinds = sampled(server, AUTOMATIC, with_lora[0]), []
    for kind, rooms in (("alone", (30, 200)), ("whole", (200, 200)), ("stages", (125, 70)), ("alone", (200, 30))):
        server.ask("TestPlacements", kinds=kind)
        server.gpus.resize([24 * GB] * 2)
        with_rooms(server, *rooms)
        assert distance(flow.again(), with_lora[1][None]) < TOLERANCE
        kinds.append(placement(server)["kind"])
        server.ask("TestUndoPatches")
    assert kinds == ["alone", "whole", "stages", "alone"]


def test_a_patchs_state_follows_the_model_from_one_card_to_both(server):
    def run(config):
        flow, results = Workflow(server, "wan_t2v", config, MODEL).patch("TestKeepsTokens").sample(), []
        for rooms in ((200, 200), (30, 200), (200, 200)):
            if config:
                server.ask("TestUndoPatches")
                server.ask("TestPlacements", kinds="alone" if min(rooms) < 100 else "whole")
                server.gpus.resize([24 * GB] * 2)
                with_rooms(server, *rooms)
            results += flow.again()
            assert not config or placement(server)["kind"] == ("alone" if min(rooms) < 100 else "whole")
        return results

    expected = run(STOCK)
    assert distance(run(AUTOMATIC), expected) < TOLERANCE


def test_running_out_of_memory_tries_a_smaller_placement_once(server, with_lora, faults):
    flow, start = sampled(server, TWO, with_lora[0]), len(server.log())
    faults.set("oom", "block")
    flow.queue()
    faults.wait()
    faults.clear()
    assert distance(flow.result(), with_lora[1][None]) < TOLERANCE
    assert "is tried once more" in server.log()[start:] and held(server)[1] < 55
    assert distance(flow.again(), with_lora[1][None]) < TOLERANCE and held(server)[1] > 95
    faults.set("oom", "block")
    with pytest.raises(PromptError, match=r"rank 1 \(cuda:1\) ran out of memory.*lower the size"):
        flow.again()
    assert server.log()[start:].count("is tried once more") == 2
    faults.clear()
    assert distance(flow.again(), with_lora[1][None]) < TOLERANCE


def prompted(server, config, encoder, text, models=1):
    flow = Workflow(server, "wan_t2v", config, MODEL)
    clip = flow.add("CLIPLoader", clip_name=encoder, type="wan")
    clip = [
        flow.add(
            "LoraLoader", model=flow.model, clip=clip, lora_name="text.safetensors", strength_model=0, strength_clip=1
        )[0],
        1,
    ]
    flow.positive = flow.add("CLIPTextEncode", clip=clip, text=text)
    flow.sample(steps=2, cfg=1.0)
    if models > 1:
        flow.sample(model=flow.load("other.safetensors"), steps=2, cfg=1.0, denoise=0.5)
    return flow


@pytest.fixture(scope="module")
def encoder(machine):
    """Of 300 MB, with a LoRA on its first and last layers."""
    write_deep_wan(machine.models / "other.safetensors")
    layers = (f"text_encoders.umt5xxl.transformer.encoder.block.{at}.layer.1.DenseReluDense.wo" for at in (0, 22))
    stand_ins.write_lora(machine, "text.safetensors", layers, (4096, 256))
    return stand_ins.write_deep_encoder(machine, layers=23)


@pytest.mark.rotating("encoders on unequal cards")
@pytest.mark.parametrize(
    ("rooms", "models", "gpus"),
    [((440, 170), 1, [0]), ((150, 500), 1, [1]), ((520, 190), 2, [0]), ((312, 312), 1, [0, 1])],
    ids=["the model makes room", "it moves", "two models", "it is spread"],
)
def test_a_new_text_reloads_nothing_when_all_fit_in_the_sum(server, encoder, rooms, models, gpus):
    # Stock's first use of a LoRA is not as its later ones are.
    expected = {text: prompted(server, STOCK, encoder, text, models).run() for text in ("a", "a fox", "the lazy dog")}
    del expected["a"]
    with_rooms(server, *rooms)
    prompted(server, TWO, encoder, "over", models).run()
    for text, right in expected.items():
        start, before = len(server.log()), held(server)
        assert distance(prompted(server, TWO, encoder, text, models).run(), right) < TOLERANCE
        assert not re.search("Parallel DiT: (loaded|.* gave up|.* left the)|Requested to load", server.log()[start:])
        assert held(server) == before
    loaded = server.ask("TestLoadedBytes")
    assert [at for at, each in enumerate(loaded) if each] == gpus and sum(loaded) > 295 * MB


def test_a_prompt_with_no_parallel_model_leaves_the_encoder_where_stock_has_it(server, encoder):
    with_rooms(server, 150, 500)
    prompted(server, STOCK, encoder, "quick").run()
    assert server.ask("TestLoadedBytes")[1] == 0


def test_a_worker_that_would_only_slow_a_call_idles_and_can_join_again(static_server):
    def run(config):
        # The second prompt has a single call, which must already be on one worker.
        results = [
            each for steps in (2, 1) for each in Workflow(server, "flux_dev", config).sample(steps=steps, cfg=1.0).run()
        ]
        alone = config and server.status()
        (flow := Workflow(server, "flux_dev", config)).sample("ParallelDiTSampler", steps=2, cfg=1.0, variations=2)
        return [*results, *flow.run()], alone

    server = static_server
    server.ask("TestSlowLink")
    try:
        start, (ours, alone) = len(server.log()), run(AUTOMATIC)
    finally:
        server.ask("TestUndoPatches")
    assert alone["split"]["text"] == "one worker" and server.status()["split"]["teams"] == 2
    assert server.log()[start:].count("loaded flux_dev") == 1
    assert distance(ours, run(STOCK)[0]) < TOLERANCE
