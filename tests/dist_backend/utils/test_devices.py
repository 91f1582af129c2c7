"""GPUs that are hidden, shared with other programs, or of another maker; and libraries that are too old."""

import re
from importlib import metadata

import pynvml
import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.environment import worker_environment
from comfyui_parallel_dit.dist_backend.utils import requirements
from comfyui_parallel_dit.dist_backend.utils.devices import ALL_GPUS_VARIABLE, as_seen_by
from support.comfy import REPOSITORY
from support.virtual_gpu.machine import GB, VirtualGpus


@pytest.mark.parametrize(("kind", "name"), [("xpu", "an Intel GPU"), ("mps", "an Apple GPU")])
def test_another_makers_gpu_is_named_and_the_cpu_is_used_only_on_request(monkeypatch, kind, name):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device(kind))
    for devices in ("auto", "0"):
        with pytest.raises(InputError, match=f"computes on {name}.*stock loader, or set devices to cpu"):
            make_plan(ParallelConfig(devices))
    assert make_plan(ParallelConfig("cpu")).devices == ("cpu", "cpu")


def test_workers_can_be_given_the_gpus_that_their_parent_does_not_see(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 3)
    assert make_plan(ParallelConfig()).devices == ("cuda:0",)
    monkeypatch.setenv(ALL_GPUS_VARIABLE, "1")
    devices = make_plan(ParallelConfig()).devices
    assert devices == ("cuda:0", "cuda:1", "cuda:2")
    assert worker_environment(devices, 2, True)["CUDA_VISIBLE_DEVICES"] == "2,1,0"


@pytest.mark.parametrize(("visible", "seen"), [(None, "1,0,2"), ("5, 3,GPU-abc", "3,5,GPU-abc")])
def test_a_workers_gpu_changes_places_with_gpu_0(monkeypatch, visible, seen):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    devices = ["cuda:2", "cuda:1", "cuda:0"]
    assert worker_environment(devices, 1, True)["CUDA_VISIBLE_DEVICES"] == seen
    assert as_seen_by(devices, 1) == ["cuda:2", "cuda:0", "cuda:1"]


@pytest.mark.slow
def test_free_memory_leaves_out_what_other_programs_use_although_cuda_on_windows_does_not(tmp_path):
    gpus = VirtualGpus(tmp_path, as_on_windows=True)
    hog = "import time, torch; held = torch.empty(2**30, device='cuda:1'); print(flush=True); time.sleep(300)"
    with gpus.start("-c", hog) as other, gpus.for_new_processes(), Pool() as pool:
        try:
            other.stdout.readline()
            first, second = (each["free_bytes"] / GB for each in pool.examine(Plan(("cuda:0", "cuda:1"), 2)))
        finally:
            other.kill()
    assert first - second == pytest.approx(4, abs=0.1)


@pytest.fixture
def installed(monkeypatch):
    def installed(package, version, real=metadata.version):
        monkeypatch.setattr(metadata, "version", lambda name: version if name == package else real(name))
        requirements.require_all.cache_clear()

    yield installed
    requirements.require_all.cache_clear()


@pytest.mark.parametrize(
    ("package", "version", "least"),
    [("torch", "2.7.1+cu128", "2.8"), ("comfy-kitchen", "0.2.9", "0.2.16"), ("diffusers", "0.35.2", "0.39")],
)
def test_too_old_a_library_is_named(installed, package, version, least):
    installed(package, version)
    with pytest.raises(InputError, match=re.escape(f"needs {package} {least} or later, and this is {version}")):
        make_plan(ParallelConfig("cpu"))


def test_a_nightly_torch_is_accepted_and_an_untested_diffusers_is_warned_of(installed, caplog):
    installed("torch", "2.8.0.dev20250601+cu128")
    make_plan(ParallelConfig("cpu"))
    assert not caplog.text
    installed("diffusers", f"{requirements.FIRST_UNTESTED_DIFFUSERS}.1")
    make_plan(ParallelConfig("cpu"))
    assert "has not been tested with diffusers" in caplog.text
    bounds = f"diffusers>={requirements.LEAST['diffusers'][0]},<{requirements.FIRST_UNTESTED_DIFFUSERS}\n"
    assert bounds in (REPOSITORY / "requirements.txt").read_text()
