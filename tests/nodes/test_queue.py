"""Queued prompts, whose samplings run side by side. Each must be what stock gives for that prompt."""

import copy
import json

import psutil
import pytest
import torch
from PIL import Image

from support import stand_ins, vaes
from support.cases import AXES, TOLERANCE, distance
from support.comfy import FP32, PromptError, Server, wait_until
from support.models import seeded, write_deep_wan
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

DATA = AXES["data"]
SEEDS = [{"seed": each} for each in range(4)]


@pytest.fixture(scope="module")
def machine(tmp_path_factory, faults):
    flags = *FP32, "--disable-dynamic-vram", "--preview-method", "latent2rgb"
    with Server(tmp_path_factory.mktemp("queue"), *flags, environment=faults.environment) as server:
        yield server


@pytest.fixture
def server(machine, faults):
    yield machine
    faults.clear()
    machine.ask("TestUndoPatches")


def plain(flow, **changes):
    flow.sample(**{"sampler_name": "euler_ancestral"} | changes)


class Queue:
    """A prompt for each of the `changes`, all queued before the first starts."""

    def __init__(self, server, config, changes, build=plain, case="wan_t2v", **extras):
        self.server, self.flows, base = server, [], Workflow(server, case, config)
        # ComfyUI runs an output node first, if it can.
        base.add("TestHoldQueue", name=(gate := server.new_name()))
        for each in changes:
            (flow := copy.copy(base)).nodes = dict(base.nodes)
            build(flow, **each)
            self.flows.append(flow.queue(**extras))
        self._start = len(server.log())
        (server.folder / "input" / gate).touch()

    def results(self):
        return [stream for flow in self.flows for stream in flow.result()]

    @property
    def runs(self):
        """How many times the workers have sampled."""
        return self.server.log()[self._start :].count("step(s) at")


def check(server, changes, build=plain, config=DATA, **options):
    expected = Queue(server, STOCK, changes, build, **options).results()
    for _ in range(2):
        queue = Queue(server, config, changes, build, **options)
        assert distance(queue.results(), expected) < TOLERANCE
    return queue.runs


def test_prompts_that_differ_in_their_seeds_are_sampled_two_at_a_time(server):
    assert check(server, SEEDS) == 2 and server.status()["split"]["teams"] == 2


def test_the_planner_looks_ahead_by_itself_once_it_knows_the_size(static_server):
    static_server.ask("TestSlowLink")
    try:
        assert check(static_server, SEEDS, config={"ulysses_degree": 0}) == 2
    finally:
        static_server.ask("TestUndoPatches")
    assert check(static_server, SEEDS[:2], config={"ulysses_degree": 2}) == 2


def test_texts_and_start_pictures_may_differ_and_each_text_is_encoded_once(server):
    encoder, vae = stand_ins.write_deep_encoder(server, layers=1), vaes.write(server, "wan21")
    for name in "ab":
        Image.fromarray((seeded(name, 48, 64, 3) * 60 + 128).byte().numpy()).save(
            server.folder / "input" / f"{name}.png"
        )

    def build(flow, text, picture):
        flow.positive = flow.add(
            "CLIPTextEncode", clip=flow.add("CLIPLoader", clip_name=encoder, type="wan"), text=text
        )
        pixels = flow.add("LoadImage", image=picture)
        flow.latent = flow.add("VAEEncode", pixels=pixels, vae=flow.add("VAELoader", vae_name=vae))
        flow.sample(denoise=0.6)

    changes = [{"text": "a fox", "picture": "a.png"}, {"text": "the dog", "picture": "b.png"}]
    assert check(server, changes, build) == 1
    server.ask("TestCountEncodings")
    Queue(server, DATA, [each | {"text": f"{each['text']} jumps"} for each in changes], build).results()
    assert server.ask("TestEncodings") == 2


def test_a_chain_of_two_advanced_samplers_on_two_models(server):
    def build(flow, seed):
        first = {"add_noise": "enable", "start_at_step": 0, "end_at_step": 2, "return_with_leftover_noise": "enable"}
        flow.sample("KSamplerAdvanced", noise_seed=seed, steps=4, **first).patch("ModelSamplingSD3", shift=3.0)
        second = {"add_noise": "disable", "start_at_step": 2, "end_at_step": 4, "return_with_leftover_noise": "disable"}
        low = flow.add("ModelSamplingSD3", model=flow.load("wan_t2v", "fp8_e5m2"), shift=5.0)
        flow.sample(
            "KSamplerAdvanced",
            model=flow.add("ModelComputeDtype", model=low, dtype="fp32"),
            noise_seed=0,
            steps=4,
            **second,
        )

    assert check(server, SEEDS[:2], build) == 2


def test_the_custom_sampler_gives_both_its_outputs(server):
    def build(flow, seed):
        links = {
            "noise": flow.add("RandomNoise", noise_seed=seed),
            "guider": flow.add(
                "CFGGuider", model=flow.model, positive=flow.positive, negative=flow.negative, cfg=2 + seed
            ),
            "sampler": flow.add("KSamplerSelect", sampler_name="dpmpp_2m_sde"),
            "sigmas": flow.add("ManualSigmas", sigmas="0.99, 0.8, 0.5, 0.3"),
        }
        flow.latent = [flow.add("SamplerCustomAdvanced", latent_image=flow.latent, **links)[0], seed % 2]

    assert check(server, SEEDS, build, case="flux_dev") == 2


def test_a_later_node_finds_the_generator_as_its_own_sampler_left_it(server):
    def build(flow, seed):
        flow.latent = flow.sample(seed=seed).add("TestAddGlobalNoise", latent=flow.latent)

    assert check(server, SEEDS[:2], build) == 1


def test_a_step_cache_gives_what_it_gives_alone(server):
    def build(flow, seed):
        flow.patch("ParallelDiTStepCache", threshold=5.0).sample(seed=seed, steps=6)

    alone = [stream for each in SEEDS[:2] for stream in Queue(server, DATA, [each], build).results()]
    queue = Queue(server, DATA, SEEDS[:2], build)
    assert distance(queue.results(), alone) < TOLERANCE and queue.runs == 1


def test_a_model_that_a_node_changes_between_two_prompts_is_sampled_again(server):
    def build(flow, seed):
        flow.sample(seed=seed).add("TestHalveWeightAfter", latent=flow.latent, model=flow.model, name="halved")

    def run(config):
        results = Queue(server, config, SEEDS[:2], build, case="wan_t2v").results()
        server.free(lambda: server.status()["state"] == "stopped", free_memory=True)
        return results

    server.free(lambda: server.status()["state"] == "stopped", free_memory=True)
    assert distance(run(DATA), run(STOCK)) < TOLERANCE


def test_each_prompt_has_its_own_progress_history_and_metadata(server):
    vae = vaes.write(server, "wan21")

    def build(flow, seed):
        pictures = flow.sample(seed=seed).add("VAEDecode", samples=flow.latent, vae=flow.add("VAELoader", vae_name=vae))
        flow.add("SaveImage", images=pictures, filename_prefix="queued")

    with server.events("watcher") as events:
        (queue := Queue(server, DATA, SEEDS[:2], build, client_id="watcher")).results()
        wait_until(lambda: sum(each["type"] == "execution_success" for each in events) == 2)
    steps = [(each["data"]["prompt_id"], each["data"]["value"]) for each in events if each["type"] == "progress"]
    assert queue.runs == 1 and steps == [(flow.prompt, step) for flow in queue.flows for step in (1, 2, 3)]
    for flow in queue.flows:
        (saved,) = server.request(f"/history/{flow.prompt}")[flow.prompt]["outputs"].values()
        found = json.loads(Image.open(server.folder / "output" / saved["images"][0]["filename"]).info["prompt"])
        assert found[flow.latent[0]] == flow.nodes[flow.latent[0]]


def test_an_error_in_one_prompt_costs_the_others_nothing(server):
    def build(flow, seed):
        # It keeps the text's place in the graph, and gives the second prompt one that its model cannot take.
        flow.positive = flow.add("ConditioningSetAreaStrength", conditioning=flow.positive, strength=1.0)
        area = {"width": 1.0, "height": 1.0, "x": 0.0, "y": 0.0, "strength": 1.0}
        if seed == 1:
            flow.nodes[flow.positive[0]] = {
                "class_type": "ConditioningSetAreaPercentage",
                "inputs": {"conditioning": flow.negative} | area,
            }
        flow.sample(seed=seed)

    def run(config):
        first, faulty, *others = Queue(server, config, SEEDS, build).flows
        with pytest.raises(PromptError) as error:
            faulty.result()
        return [stream for each in (first, *others) for stream in each.result()], str(error.value)

    (ours, message), (expected, stocks) = run(DATA), run(STOCK)
    assert distance(ours, expected) < TOLERANCE and message == stocks


@pytest.mark.parametrize("event", ["cancel", "delete", "replace the file"])
def test_what_happens_in_the_middle_of_a_run_costs_the_others_nothing(server, faults, event):
    changes = [each | {"steps": 8} for each in SEEDS[:3]]
    expected = Queue(server, STOCK, changes).results()
    Queue(server, DATA, SEEDS[:2]).results()
    pids = server.pids()
    faults.set("spin", "block", rank=None, seconds=0.1)
    first, second, third = Queue(server, DATA, changes).flows
    wait_until(lambda: (server.status()["run"] or {}).get("steps", 0) >= 3)
    if event == "cancel":
        server.request("/interrupt", {})
    elif event == "delete":
        server.request("/queue", {"delete": [second.prompt]})
    else:
        path = server.models / server.model_file("wan_t2v")
        path.with_suffix(".new").write_bytes(path.read_bytes())
        path.with_suffix(".new").replace(path)
    faults.clear()
    for flow, right in zip((first, second, third), expected, strict=True):
        if (event, flow) == ("cancel", first):
            with pytest.raises(PromptError, match="execution_interrupted"):
                flow.result()
        elif (event, flow) != ("delete", second):
            assert distance(flow.result(), [right]) < TOLERANCE
    assert server.pids() == pids


def test_a_faster_worker_takes_more_of_the_samplings(server, faults):
    flow = Workflow(server, "wan_t2v", DATA).sample("ParallelDiTSampler", variations=4, steps=3)
    expected = torch.cat([Workflow(server, "wan_t2v", STOCK).sample(seed=5 + at).run()[0] for at in range(4)])
    flow.run()
    faults.set("count", "block", rank=None, seconds=[0, 0.5])
    assert distance(flow.again(), expected) < TOLERANCE
    fast, slow = faults.counts()
    assert fast >= 2 * slow


def test_running_out_of_memory_in_one_team_is_tried_again(server, faults):
    changes = [each | {"steps": 8} for each in SEEDS[:2]]
    expected = Queue(server, STOCK, changes).results()
    faults.set("spin", "block", rank=None, seconds=0.1)
    queue = Queue(server, DATA, changes)
    wait_until(lambda: (server.status()["run"] or {}).get("steps", 0) >= 3)
    faults.set("oom", "block")
    faults.wait()
    faults.clear()
    assert distance(queue.results(), expected) < TOLERANCE


def test_the_workers_start_and_the_file_is_read_while_the_text_encoder_runs(server):
    server.request("/parallel_dit/release", {})
    file, comfyui = write_deep_wan(server.models / "unread.safetensors"), psutil.Process(server.process.pid)
    flow, gate = Workflow(server, "wan_t2v", DATA, file.name), server.new_name()
    read = comfyui.io_counters().read_chars + file.stat().st_size
    clip = flow.add("CLIPLoader", clip_name=stand_ins.write_deep_encoder(server, layers=1), type="wan")
    flow.positive = flow.add("CLIPTextEncode", clip=flow.add("TestHoldClip", clip=clip, name=gate), text="a fox")
    flow.sample(steps=1).queue()
    try:
        wait_until(lambda: server.status()["state"] == "idle" and len(server.pids()) == 2)
        wait_until(lambda: comfyui.io_counters().read_chars > read, 10)
    finally:
        pids = server.pids()
        (server.folder / "input" / gate).touch()
    assert flow.result() and server.pids() == pids
