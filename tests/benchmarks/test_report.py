"""`parallel-dit report`, in its tiny mode."""

import itertools
import os
import re
import subprocess
import sys

import pytest

from support.comfy import REPOSITORY
from support.virtual_gpu.machine import VirtualGpus

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]


def report(folder, *flags, **variables):
    command = [sys.executable, REPOSITORY, "report", *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=os.environ | variables)
    return result, "".join(path.read_text() for path in folder.iterdir())


@pytest.mark.rotating("whole programs")
def test_it_tests_times_and_writes_one_file_to_paste(tmp_path, tmp_path_factory):
    gpus = VirtualGpus(tmp_path_factory.mktemp("gpus"))
    result, text = report(tmp_path, "--tiny", "--minutes", "14", **gpus.environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert text in result.stdout and "Nothing failed." in text
    _, doctor, tests, wan, flux, vae = text.split("\n== ")
    assert re.search(r"torch +2", doctor) and "nccl" in doctor
    assert re.search(r"^[1-9]\d* passed", tests, re.MULTILINE)
    for part, run in itertools.product((wan, flux, vae), ("one worker", "2 workers")):
        # With no flags these GPUs compute in half precision. This is four times bf16's.
        assert float(re.search(rf"{run} .* of stock +(\S+) from stock", part)[1]) < 0.032
    assert re.findall(r"share of (\d), simulated +[\d.]+ ms", wan + flux) == list("248248")
    assert re.search("torch_(flash|cudnn|efficient)", wan)


def test_one_failure_does_not_stop_the_rest(tmp_path):
    result, text = report(tmp_path, "--tiny", "--only", "flux", "flux_vae", "doctor", COMFYUI_PATH=str(tmp_path))
    assert result.returncode == 1
    assert text.count("Set COMFYUI_PATH") == 2 and "Failed or out of time: flux; flux_vae." in text
    assert "What to change" in text


def test_it_ends_on_time_and_says_what_it_left(tmp_path):
    result, text = report(tmp_path, "--tiny", "--minutes", "1", "--only", "z_image", "qwen")
    assert result.returncode == 1 and "OUT OF TIME: z_image" in text and "OUT OF TIME: qwen" in text


@pytest.mark.parametrize(
    ("flags", "message"), [(["--devices", "cpu"], "is for GPUs.*--tiny"), (["--only", "sdxl"], "no part 'sdxl'.*wan")]
)
def test_a_mistake_gets_one_line(tmp_path, flags, message):
    result, text = report(tmp_path, *flags)
    assert (result.returncode, text) == (1, "") and re.fullmatch(f"parallel-dit: .*{message}.*\n", result.stderr)
