"""The commands, run as a user runs them."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui
from comfyui_parallel_dit.dist_backend.demo.sample import WEIGHTS
from comfyui_parallel_dit.dist_backend.pool.doctor import advise
from support.comfy import REPOSITORY


def run(folder, *arguments):
    command = Path(sys.executable).with_name("parallel-dit")
    return subprocess.run([command, *arguments], cwd=folder, capture_output=True, text=True, timeout=850)


def test_the_demo_draws_the_same_houses_on_one_worker_and_on_two(tmp_path):
    result = run(tmp_path, "demo", "--steps", "10")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Largest difference.*: (\S+)", result.stdout)[1]) < 1e-3
    assert "10/10" in result.stderr
    one, two = (
        np.array(Image.open(tmp_path / "parallel-dit-demo" / name), int)
        for name in ("one-worker.png", "two-workers.png")
    )
    assert np.abs(one - two).max() <= 1
    day, _, night, _ = np.split(one, 4, axis=1)
    # The first prompt is a red house on the left by day: sky, grass, and the wall under the window.
    for (row, column), colour in {
        (8, 8): (135, 200, 245),
        (248, 128): (95, 175, 75),
        (212, 104): (205, 60, 50),
    }.items():
        assert np.abs(day[row, column] - colour).max() < 50
    assert night[8, 8].sum() < 200
    assert WEIGHTS.stat().st_size < 5e6


def bench(folder, *sections):
    result = run(
        folder, "bench", "--devices", "cpu", "--size", "tiny", "--rounds", "2", "--json", "out", "--only", *sections
    )
    assert result.returncode == 0, result.stderr
    return result, json.loads((folder / "out").read_text())


@pytest.mark.rotating("commands")
@pytest.mark.slow
@pytest.mark.comfyui
def test_the_bench_runs_another_checkout_beside_this_one(tmp_path):
    result = run(tmp_path, "bench", "--devices", "cpu", "--baseline", ".")
    assert result.returncode and "is no checkout of this pack" in result.stderr
    figures = bench(tmp_path, "baseline", "--baseline", REPOSITORY)[1]["baseline"]["figures"]
    assert [each["at_least"] for each in figures if each["value"] > 0] == [0.98, 0.95]


@pytest.mark.rotating("commands")
@pytest.mark.slow
def test_the_bench_compares_like_with_like(tmp_path):
    result, figures = bench(tmp_path, "speed", "memory")
    rows = figures["speed"]["rows"]
    everyone = {
        "one worker",
        "limit",
        "data parallel",
        "Ulysses",
        "ring",
        "plain diffusers",
        "cache-dit",
        "yunchang",
        "stock ComfyUI",
    }
    assert set(rows) | set(figures["speed"]["absent"]) == everyone
    assert all(row["difference"] < 1e-4 and len(row["all_seconds"]) == 2 for row in rows.values())
    assert rows["Ulysses"]["sent_bytes"] > rows["one worker"]["sent_bytes"] == 0
    assert figures["memory"]["tokens"] == [64, 640]
    assert "Ulysses / limit" in result.stdout and "ring 4" in result.stdout


@pytest.mark.rotating("commands")
@pytest.mark.slow
@pytest.mark.parametrize(
    "section",
    [
        "link",
        "prompt",
        "jobs",
        "engine",
        "overheads",
        "lossy",
        "loading",
        "weights",
        "parts",
        "vae",
        "planner",
        "unequal",
    ],
)
def test_the_longer_benchmarks_print_each_figure_that_they_save(tmp_path, section):
    result, saved = bench(tmp_path, section)
    assert saved[section]["figures"] or saved[section]["absent"]
    assert all(each["name"] in result.stdout and math.isfinite(each["value"]) for each in saved[section]["figures"])


@pytest.mark.slow
def test_plan_prints_the_alternatives_for_a_saved_config(tmp_path, model_file):
    (tmp_path / "in.json").write_text('{"version": 1, "devices": "cpu"}')
    size = "--width", "832", "--height", "480", "--frames", "5", "--batch", "2"
    result = run(tmp_path, "plan", model_file("wan_t2v"), *size, "--config", "in.json", "--save-config", "out.json")
    assert result.returncode == 0, result.stderr
    for pattern in (
        "3,120 image",
        "whole on each",
        r"one worker +\S+ +1\.00",
        "ring 2 ",
        "Ulysses 2 ",
        "batch rows 2 ",
        "Chosen: ",
    ):
        assert re.search(pattern, result.stdout)
    assert json.loads((tmp_path / "out.json").read_text())["warmup_steps"] == 1


@pytest.mark.slow
def test_the_doctor_reports_versions_kernels_links_and_advice(tmp_path):
    result = run(tmp_path, "doctor", "--devices", "cpu")
    assert result.returncode == 0, result.stderr
    versions = r"diffusers +\d", r"transformers +\d", r"ComfyUI +0\.\d" if find_comfyui() else "ComfyUI +not found"
    for pattern in (*versions, r"Rank 1 \(cpu\)", "torch_cpu: works", r"from 0 +- +\d+\.\d\d", "run on the CPU"):
        assert re.search(pattern, result.stdout)


def test_the_doctors_advice_for_gpus():
    good = {
        "name": "A",
        "backend": "nccl",
        "free_bytes": 9e9,
        "total_bytes": 1e10,
        "kernels": {"sage": "not installed"},
    }
    devices, fast, slow = ("cuda:0", "cuda:1"), {"bandwidth": [2e10, 2e10]}, {"bandwidth": [1e9, 1e9]}
    assert advise(devices, [good | fast] * 2, peer_to_peer=True) == []
    (in_docker,) = advise(devices, [good | fast | {"free_shm": 2**26}] * 2, peer_to_peer=True)
    assert "64 MB" in in_docker and "--shm-size" in in_docker
    bad = {"name": "B", "backend": "gloo", "free_bytes": 1e9, "kernels": {"flash_attn_2": "undefined symbol"}}
    advice = " ".join(advise(devices, [good | slow | bad, good | slow], peer_to_peer=False))
    for phrase in ("no NCCL", "NCCL_P2P_DISABLE", "GPUs differ", "cuda:0 has only", "flash_attn_2 fails", "is slow"):
        assert phrase in advice


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_a_bad_setting_gives_one_line_and_no_traceback(tmp_path, command):
    result = run(tmp_path, command, "--devices", "62,63")
    assert result.returncode == 1
    assert re.fullmatch(r"parallel-dit: GPU 62 does not exist.*\n", result.stderr)
