"""The workers' life beside a real server: starting, cancelling, freeing and ending."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import upscalers, vaes
from support.cases import TOLERANCE, distance
from support.comfy import FP32, PACK_FOLDER, PromptError, Server, wait_until
from support.faults import is_running, wait_for_exit
from support.models import weights, write_deep_wan, write_model
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.deadlines]

TWO = {"ulysses_degree": 2}


@pytest.fixture(scope="module")
def own_server(tmp_path_factory, faults):
    with Server(tmp_path_factory.mktemp("lifecycle"), *FP32, environment=faults.environment) as server:
        yield server


@pytest.fixture
def server(own_server, faults):
    faults.clear()
    return own_server


def sampling(server, config, patch=None):
    flow = Workflow(server, "flux_dev", config)
    return (flow.patch(patch) if patch else flow).sample()


def is_right(server, patch=None, is_ours_first=False):
    # Ours last, as a rule: ComfyUI drops a loader's output when a prompt does without it.
    configs = (TWO, STOCK) if is_ours_first else (STOCK, TWO)
    return distance(*(sampling(server, config, patch).run() for config in configs)) < TOLERANCE


def test_starting_comfyui_starts_no_worker_and_loads_no_diffusers(server):
    """It is first, so the server has done nothing yet."""
    assert server.status()["state"] == "stopped"
    assert psutil.Process(server.process.pid).children() == []
    assert re.search(rf"seconds: .*{re.escape(PACK_FOLDER)}", server.log())
    assert "diffusers" not in server.ask("TestModules")


def test_comfyui_holds_no_weights_and_later_prompts_reload_nothing(server):
    assert is_right(server)
    workers, loads = server.pids(), server.log().count("Parallel DiT: loaded")
    flow = Workflow(server, "flux_dev", TWO).sample(seed=99)
    flow.add("TestWeightsHeld", model=flow.model, name="held")
    flow.run()
    assert server.download("held") < 0.05 * (server.models / server.model_file("flux_dev")).stat().st_size
    assert (server.pids(), server.log().count("Parallel DiT: loaded")) == (workers, loads)
    status = server.status()
    assert (status["state"], status["plan"]["ulysses"], status["models"][0]["family"]) == ("idle", 2, "Flux")
    for rank, worker in enumerate(status["workers"]):
        assert (worker["rank"], worker["device"]) == (rank, f"cuda:{rank}")
        assert worker["weight_bytes"] > 0 and worker["compute_seconds"] > 0 and worker["wait_seconds"] > 0
    assert len(re.findall(r"\[Parallel DiT rank \d\] Attention kernel", server.log())) == server.log().count(
        "started in"
    )


def test_another_sequence_split_keeps_the_workers_and_one_copy_of_the_model(server):
    first = Workflow(server, "flux_dev", TWO).sample().run()
    workers = server.pids()
    for config in ({"ring_degree": 2}, {"use_cfg_parallel": True}, {}):
        assert distance(Workflow(server, "flux_dev", config).sample().run(), first) < TOLERANCE
    assert server.pids() == workers
    Workflow(server, "wan_t2v", TWO).sample().run()
    assert [model["family"] for model in server.status()["models"]] == ["WAN21"]


@pytest.mark.rotating("restarts")
def test_a_vae_that_runs_out_of_memory_falls_back_to_stocks_tiles(server, faults):
    def decode(config):
        return vaes.queue(server, vaes.write(server, "wan21"), config, "VAEDecode", (1, 16, 2, 5, 3))

    stock = decode(STOCK).result()
    faults.set("oom", "block")
    flow = decode(TWO)
    faults.wait()
    faults.clear()
    assert distance(flow.result(), stock) < TOLERANCE
    assert "retrying with tiled VAE decoding" in server.log()


def test_comfyui_batches_the_two_prompts_for_cfg_parallel(server):
    (latent,) = Workflow(server, "flux_dev", {"use_cfg_parallel": True}).sample().run()
    assert server.status()["split"]["rows"] == 2
    assert server.status()["workers"][0]["sent_bytes"] < 1.2 * latent.nbytes, "its row of the result, and no tokens"


@pytest.mark.parametrize("patch", [None, "TestAttentionClosures"], ids=["plain", "patched"])
def test_cancel_stops_inside_a_step_and_keeps_the_weights(server, faults, patch):
    assert is_right(server, patch)
    workers = server.pids()
    faults.set("spin", "block", rank=None, seconds=2)
    flow = sampling(server, TWO, patch).queue()
    faults.wait()
    assert server.status()["state"] == "running"
    started = time.monotonic()
    server.request("/interrupt", {})
    with pytest.raises(PromptError, match="execution_interrupted"):
        flow.result()
    assert time.monotonic() - started < 2 + 2, "the step has four blocks"
    assert server.status()["models"]
    faults.clear()
    loads = server.log().count("Parallel DiT: loaded")
    assert is_right(server, patch, is_ours_first=True)
    assert (server.pids(), server.log().count("Parallel DiT: loaded")) == (workers, loads)


def test_a_cancel_keeps_the_workers_of_an_upscale_model(server, faults):
    def frames(config, count):
        return upscalers.queue(server, config, (count, 9, 11, 3), "esrgan")

    frames(TWO, 3).result()
    workers = server.pids()
    faults.set("spin", "block", None, 0.1)
    flow = frames(TWO, 200)
    faults.wait()
    # Past the first wave, another thread waits for the workers.
    time.sleep(1.5)
    server.request("/interrupt", {})
    with pytest.raises(PromptError, match="execution_interrupted"):
        flow.result()
    faults.clear()
    assert distance(frames(TWO, 3).result(), frames(STOCK, 3).result()) < 1e-6
    assert server.pids() == workers


@pytest.mark.rotating("restarts")
@pytest.mark.parametrize(
    ("do", "config", "patch", "message"),
    [
        ("raise", TWO | {"strict": True}, None, r"fails in the workers.*a bug in a block"),
        ("kill", TWO, None, r"rank 1 \(cuda:1\) was killed"),
        ("freeze", TWO | {"watchdog_seconds": 2}, None, r"for 2 s.*rank 1 \(cuda:1\) is frozen"),
        ("raise", TWO | {"strict": True}, "TestAttentionClosures", r"fails in the workers.*a bug in a block"),
        ("kill", TWO, "TestAttentionClosures", r"rank 1 \(cuda:1\) was killed"),
        ("freeze", TWO | {"watchdog_seconds": 2}, "TestAttentionClosures", r"for 2 s.*rank 1 \(cuda:1\) is frozen"),
    ],
)
def test_a_workers_failure_reaches_the_user_and_the_queue_goes_on(server, faults, do, config, patch, message):
    assert is_right(server, patch)
    faults.set(do, "block")
    with pytest.raises(PromptError, match=f"(?s){message}"):
        sampling(server, config, patch).run()
    faults.clear()
    assert is_right(server, patch)


def test_unloading_models_gives_the_weights_back_and_keeps_the_workers(server):
    # torch's allocator gives back only whole segments, of up to 20 MB.
    Workflow(server, "wan_t2v", TWO, write_deep_wan(server.models / "deep.safetensors").name).sample(steps=1).run()
    workers = server.status()["workers"]
    before = [sum(server.gpus.used(worker["pid"])) for worker in workers]
    server.free(lambda: all(model["weight_bytes"] == 0 for model in server.status()["models"]), unload_models=True)
    for worker, was in zip(workers, before, strict=True):
        pid, left = worker["pid"], was - 0.9 * worker["weight_bytes"]
        wait_until(lambda pid=pid, left=left: sum(server.gpus.used(pid)) < left, 10)
    assert is_right(server)
    assert server.pids() == [worker["pid"] for worker in workers]


def test_unloading_models_ends_a_frozen_worker_long_before_the_watchdog(server):
    Workflow(server, "flux_dev", TWO | {"watchdog_seconds": 3600}).sample().run()
    workers = server.pids()
    os.kill(workers[1], signal.SIGSTOP)
    server.free(lambda: not any(map(is_running, workers)), unload_models=True)
    assert is_right(server)


def test_many_doctors_block_no_route_and_a_cancel_ends_them_and_the_prompt(server, faults):
    server.request("/parallel_dit/release", {})
    faults.set("hang", "start")
    with ThreadPoolExecutor(40) as threads:
        doctors = [threads.submit(server.request, "/parallel_dit/doctor", {}) for _ in range(40)]
        faults.wait()
        time.sleep(1)
        assert server.request("/parallel_dit/plan", {})["workers"]
        prompt = server.queue({"1": {"class_type": "TestWait", "inputs": {"seconds": 2, "name": "waited"}}})
        time.sleep(0.5)
        server.request("/interrupt", {})
        assert all("doctor was cancelled" in str(each.exception(10)) for each in doctors)
    with pytest.raises(PromptError, match="execution_interrupted"):
        server.finish(prompt)


@pytest.mark.rotating("restarts")
@pytest.mark.parametrize(
    ("route", "body"), [("/free", {"unload_models": True, "free_memory": True}), ("/parallel_dit/release", {})]
)
def test_freeing_everything_ends_the_workers(server, route, body):
    assert is_right(server)
    workers = server.pids()
    server.free(lambda: not any(map(is_running, workers)), route, **body)
    assert server.status()["state"] == "stopped"
    assert is_right(server)


def test_freeing_everything_also_ends_workers_whose_model_has_gone(server):
    assert is_right(server)
    workers = server.pids()
    Workflow(server, "flux_dev", STOCK).sample().run()
    server.free(lambda: not any(map(is_running, workers)), "/api/free", free_memory=True)


def test_files_of_one_name_in_several_folders_do_not_pile_up(server):
    for run in range(3):
        (server.models / f"run{run}").mkdir()
        write_model("flux_dev", server.models / f"run{run}" / "epoch.safetensors")
        Workflow(server, "flux_dev", TWO, f"run{run}/epoch.safetensors").sample(steps=1).run()
    assert sum("epoch" in model["name"] for model in server.status()["models"]) == 1


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_replaced_file_is_used_by_the_very_same_prompt(server, is_linked):
    flow = Workflow(server, "flux_dev", TWO, write_model("flux_dev", server.models / "mine.safetensors").name).sample()
    if is_linked:
        flow.nodes[flow.model[0]]["inputs"]["unet_name"] = flow.add("TestChoice", text="mine.safetensors")
    before = flow.run()
    write_model("flux_dev", server.models / "mine.safetensors", weights("flux_dev", "retrained"))
    flow.prompt = server.queue(flow.nodes)
    after = flow.result()
    assert distance(after, before) > 0.1
    assert [model["name"] for model in server.status()["models"]].count("mine.safetensors") == 1
    assert distance(after, Workflow(server, "flux_dev", STOCK, "mine.safetensors").sample().run()) < TOLERANCE


@pytest.mark.rotating("restarts")
@pytest.mark.parametrize(
    ("ending", "fault"), [("SIGINT", None), ("SIGKILL", "hang"), ("SIGKILL", "freeze"), ("exec", "hang")]
)
def test_nothing_outlives_comfyui(tmp_path, server, faults, ending, fault):
    with Server(tmp_path, environment=faults.environment) as doomed:
        faults.set(fault, fault and "load")
        flow = Workflow(doomed, "flux_dev", TWO).sample().queue()
        if fault:
            faults.wait()
        else:
            flow.result()
            assert is_right(server), "a second server works beside it"
        workers = doomed.pids()
        if ending == "exec":
            with pytest.raises(OSError):
                doomed.request("/test/exec", {})
        else:
            os.kill(doomed.process.pid, getattr(signal, ending))
            doomed.process.wait(60)
        wait_for_exit(workers)
        assert ending != "exec" or doomed.process.poll() is None
        assert [path for path in (tmp_path / "tmp").rglob("*") if not path.is_dir()] == []


@pytest.mark.rotating("restarts")
def test_moved_internals_are_named_and_comfyui_still_starts(tmp_path):
    with (
        Server(tmp_path, environment={"TEST_REMOVE_FROM_COMFY": "comfy.lora.calculate_shape"}) as server,
        pytest.raises(PromptError, match=r"lacks comfy.lora.calculate_shape.*Update Parallel DiT"),
    ):
        Workflow(server, "flux_dev", TWO).sample().run()
