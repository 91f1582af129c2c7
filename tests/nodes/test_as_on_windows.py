"""Windows' driver and ComfyUI's hiding of GPUs there, imitated on virtual GPUs."""

from pathlib import Path

import psutil
import pytest

from support import stand_ins
from support.cases import TOLERANCE, distance
from support.comfy import FP32, Server
from support.loras import lora
from support.models import write_deep_wan
from support.virtual_gpu.machine import VirtualGpus
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = {"ulysses_degree": 2}
DEEP = "deep.safetensors"


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    with Server(folder, *FP32, gpus=VirtualGpus(folder, as_on_windows=True)) as server:
        write_deep_wan(server.models / DEEP)
        yield server


def test_the_workers_use_every_gpu_and_each_sees_only_its_own(windows):
    assert len(windows.request("/system_stats")["devices"]) == 1
    expected = Workflow(windows, "wan_t2v", STOCK).sample().run()
    assert all(distance(each, expected) < TOLERANCE for each in Workflow(windows, "wan_t2v", {}).sample().twice())
    assert windows.status()["transport"] == "shared_memory"
    assert [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in windows.pids()] == ["0", "1"]


@pytest.mark.rotating("restarts")
def test_gpus_that_the_user_has_hidden_stay_hidden(tmp_path):
    gpus = VirtualGpus(tmp_path, as_on_windows=True)
    with Server(tmp_path, gpus=gpus, environment={"CUDA_VISIBLE_DEVICES": "0"}) as server:
        assert len(server.request("/parallel_dit/plan", {})["workers"]) == 1


def permissions(pid, name):
    return {line.split()[1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if line.endswith(name)}


def test_no_process_maps_the_file_so_that_it_counts_against_the_commit_limit(windows):
    Workflow(windows, "wan_t2v", TWO, DEEP).patch("TestBlockClosure").sample(steps=1).run()
    assert [permissions(pid, DEEP) for pid in (windows.process.pid, *windows.pids())] == [{"r--s"}] * 3


def test_a_hook_lora_is_written_into_offloaded_weights_and_not_into_the_mapping(windows):
    name = windows.lora_file(lora("wan_t2v"))

    def run(config):
        flow = Workflow(windows, "wan_t2v", config)
        hooks = flow.add("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
        settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        flow.positive = flow.add("ConditioningSetProperties", cond_NEW=flow.positive, **settings)
        return flow.sample(steps=1).twice()

    expected = run(STOCK)[1]
    assert all(distance(each, expected) < TOLERANCE for each in run(TWO | {"offload": "sequential"}))
    assert windows.status()["way"]["engine"] == "comfyui"


def after(windows, action):
    """A stock model samples, and then one of ours. Returns what each side has after the action."""
    flow = Workflow(windows, "wan_t2v", STOCK).sample(steps=1)
    flow.config = TWO
    flow.sample(model=flow.load(DEEP), steps=1)
    flow.latent = flow.add("TestMemory", latent=flow.latent, action=action, name=(name := windows.new_name()))
    flow.run()
    return windows.download(name)


def test_each_side_makes_room_although_cuda_reports_the_others_memory_as_free(windows):
    comfyuis, _, (first, second) = after(windows, "nothing")
    assert comfyuis == ["WAN21"] and first == second
    assert after(windows, "the workers need what seems free")[0] == []
    less, same = after(windows, "comfyui needs what seems free")[2]
    assert less < first and same == second


def test_unloading_models_empties_the_gpu_that_comfyui_cannot_see(windows):
    assert after(windows, "comfyui needs everything")[2][1], "room on GPU 0 costs GPU 1 nothing"
    full = windows.gpus.used()[1]
    left = full - 0.9 * (windows.models / DEEP).stat().st_size
    windows.free(lambda: windows.gpus.used()[1] < left, unload_models=True)


def test_with_no_second_gpu_in_sight_the_text_encoder_stays_and_the_log_says_so(windows):
    stand_ins.write(windows)
    flow = Workflow(windows, "wan_t2v", TWO)
    clip = flow.add("CLIPLoader", clip_name="umt5_xxl_fp8_e4m3fn_scaled.safetensors", type="wan")
    flow.positive = flow.add("CLIPTextEncode", clip=flow.add("ParallelDiTCLIPDevice", clip=clip), text="a fox")
    flow.sample(steps=1, cfg=1.0).run()
    assert "the text encoder stays where it is" in windows.log()
