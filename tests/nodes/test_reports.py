"""Each prompt's report in the history and the status, the timing of one device, and idle workers."""

import pytest

from support.cases import TOLERANCE, distance
from support.comfy import PromptError, Server, wait_until
from support.models import write_model
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]
ULYSSES = {"ulysses_degree": 2}


def report_of(flow):
    return wait_until(lambda: flow.server.request(f"/history/{flow.prompt}"))[flow.prompt]["parallel_dit"]


def own_file(server, model):
    """The server remembers the times of other tests' files."""
    return write_model(model, server.models / f"{server.new_name()}.safetensors").name


def model_of(flow):
    flow.again()
    (model,) = report_of(flow)["models"]
    return model


def test_a_gain_is_the_ratio_of_two_measured_times_of_the_same_job(server):
    file = own_file(server, "flux_dev")

    def flow(config, **changes):
        return Workflow(server, "flux_dev", config, file).sample(**{"steps": 5, "sampler_name": "ddim"} | changes)

    ours = flow(ULYSSES)
    first = model_of(ours)
    assert (first["model"], first["steps"], first["speedup"]) == (file, 5, None)
    assert server.status()["last_run"]["estimated_speedup"] is None
    assert first["seconds_a_step"] * 3 < first["seconds"] < report_of(ours)["nodes"][0]["seconds"]
    assert model_of(flow(STOCK, cfg=1.0))["speedup"] is None

    stock = model_of(flow(STOCK))
    assert (stock["way"]["engine"], stock["way"]["reason"], stock["workers"]) == ("stock", None, None)
    assert stock["speedup"] == stock["seconds_a_step"] / first["seconds_a_step"]
    for _ in range(2):
        server.request("/parallel_dit/release", {})
        again, status = model_of(ours), server.status()
        assert again["speedup"] == stock["seconds_a_step"] / again["seconds_a_step"]
        assert status["last_run"]["estimated_speedup"] == again["speedup"]
        assert report_of(ours).items() < status["last_prompt"].items()


@pytest.mark.parametrize("stays_ours", [None, "loader", "apply"])
def test_timing_one_device_saves_nothing_and_leaves_no_unfinished_result(server, stays_ours):
    def flow(config):
        made = Workflow(server, "wan_t2v", STOCK if stays_ours == "apply" else config, own_file(server, "wan_t2v"))
        made = made.apply(config) if stays_ours == "apply" else made
        made = made.patch("ParallelDiTStepCache", threshold=0.0) if stays_ours and config else made
        return made.sample(steps=8, sampler_name="dpmpp_2m")

    expected = (ours := flow(ULYSSES)).run()
    timing = server.request("/parallel_dit/time", {})["prompt_id"]
    server.finish(timing)
    entry, last = server.request(f"/history/{timing}")[timing], server.status()["last_prompt"]
    (alone,), (model,) = entry["parallel_dit"]["models"], last["models"]
    assert (alone["steps"], alone["way"]["engine"]) == ((8, "comfyui") if stays_ours else (5, "stock"))
    assert last["prompt_id"] == ours.prompt and model["speedup"] == alone["seconds_a_step"] / model["seconds_a_step"]
    assert not (server.folder / "output" / ours.name).exists()

    stock = server.request("/parallel_dit/convert", {"to": "stock", "workflow": ours.nodes})["workflow"]
    server.finish(server.queue(stock))
    assert distance(server.download(ours.name), expected) < TOLERANCE
    if not stays_ours:
        with pytest.raises(PromptError, match="no parallel sampling"):
            server.request("/parallel_dit/time", {})


def test_each_model_of_a_prompt_is_reported_with_its_fallback(server):
    flow = Workflow(server, "wan_t2v", ULYSSES)
    plain = flow.model
    flow.patch("TestHoldsLock").sample().sample(model=plain)
    for _ in range(2):
        flow.again()
        first, second = report_of(flow)["models"]
        assert "lock" in first["way"]["reason"] and "TestHoldsLock" in first["way"]["node"] and not first["speedup"]
        assert (second["way"]["engine"], second["split"]["text"]) == ("comfyui", "Ulysses 2")


def test_a_cancel_and_an_error_are_reported_as_that(server):
    flow = Workflow(server, "wan_t2v", ULYSSES).sample(steps=5000).queue()
    wait_until(lambda: (server.status()["run"] or {}).get("steps", 0) > 3)
    server.request("/interrupt", {})
    report = report_of(flow)
    assert (report["outcome"], report["error"], report["models"][0]["complete"]) == ("cancelled", None, False)
    assert report["models"][0]["parallel_seconds_a_step"] is None
    report = report_of(Workflow(server, "wan_t2v", ULYSSES | {"strict": True}).patch("TestHoldsLock").sample().queue())
    assert (report["outcome"], report["error"]["title"]) == ("error", "KSampler")
    assert "turn off strict" in report["error"]["message"]


def test_samplings_side_by_side_are_one_entry_and_a_queued_prompt_has_it_too(server):
    data = {"data_parallel_degree": 2}
    # Of nine calls, the last has no other beside it.
    model = model_of(Workflow(server, "wan_t2v", data).sample("ParallelDiTSampler", variations=3))
    assert (model["samplings"], model["steps"]) == (3, 9) and "side by side" in model["split"]["text"]
    flows = [Workflow(server, "wan_t2v", data).sample(steps=20, seed=seed) for seed in range(3)]
    for each in flows:
        each.nodes |= {at: node for at, node in flows[0].nodes.items() if node["class_type"] == "TestInputs"}
        each.queue()
    hosts = [report_of(each)["models"][0]["beside"] for each in flows]
    assert hosts in ([None, flows[0].prompt, None], [None, None, flows[1].prompt])


def test_idle_workers_exit_if_asked_to_and_start_again(tmp_path):
    with Server(tmp_path, gpus=0, environment={"PARALLEL_DIT_IDLE_SECONDS": "1.5"}) as server:
        flow = Workflow(server, "wan_t2v", {"ulysses_degree": 1}).sample()
        expected = flow.run()
        wait_until(lambda: server.status()["state"] == "stopped", 20)
        assert "workers exit, after 1.5 s" in server.log() and not server.status()["failed"]
        assert distance(flow.again(), expected) == 0
