"""How `parallel-dit generate` ends when something is wrong."""

import json
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from comfyui_parallel_dit.dist_backend.cli import generate_request
from comfyui_parallel_dit.dist_backend.cli.main import _parser, main
from comfyui_parallel_dit.dist_backend.pipelines import loading
from support import pipelines
from support.faults import wait_for_exit


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--use_ray"], "unrecognized arguments: --use-ray"),
        (["--height", "tall"], "'tall' is not a whole number from 16"),
        (["--guidance_scale", "nan"], "'nan' is not a number"),
        (["--split_scheme=col"], "invalid choice: 'col'"),
        (["--model", "nobody/nothing"], "nobody/nothing is not a folder here, and the hub did not give it"),
        (["--model", "./nowhere"], "neither a hub name nor a folder"),
        (["--model", "other"], "KolorsPipeline has no transformer to share out"),
        (["--model", "newer"], "needs the pipeline NewPipeline, which this diffusers lacks"),
        (["--negative_prompt", "a", "b", "c"], "2 prompt(s) and 3 negative ones"),
        (["--output", "file/inside"], "Nothing can be written to file/inside"),
        (["--image", "file"], "--image cannot be read"),
        (["--image", "in.png"], "PixArtAlphaPipeline takes no --image"),
        (["--coco_path", "file"], "has no annotations"),
        (["--use_cuda_graph", "--use_torch_compile"], "Choose one"),
        (["--use_fast_attn", "--ring_degree", "2"], "Choose one"),
        (["--attn_layer_num_for_pp", "1", "1"], "Set pipefusion_parallel_degree to 2"),
        (["--pool", "lab"], "no pool called 'lab'"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_gets_one_line_before_any_model_loads(folder, tmp_path, monkeypatch, capsys, words, message):
    model = str(folder("pixart"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(loading, "load", lambda *arguments: pytest.fail("a model was loaded"))
    Path("file").write_text("text")
    for name, kind in {"other": "KolorsPipeline", "newer": "NewPipeline"}.items():
        Path(name).mkdir()
        Path(name, "model_index.json").write_text(json.dumps({"_class_name": kind}))
    pipelines.picture("in.png")
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        sys.exit(main(["generate", "--model", model, "--prompt", "one", "two", *words]))
    (line,) = capsys.readouterr().err.splitlines()
    assert ending.value.code and message in line and not Path("parallel-dit-output").exists()


def test_dashes_and_underscores_are_alike_and_a_prompt_is_left_as_it_is():
    first, second = (
        _parser().read(["generate", "--prompt", "--a_b c", f"--ring{mark}degree=2", f"--use{mark}cfg{mark}parallel"])
        for mark in "-_"
    )
    assert first == second and (first.prompt, first.ring_degree) == (["--a_b c"], 2)


def test_xdits_degrees_take_as_many_gpus_as_they_multiply_to():
    def devices(*words):
        return generate_request.config_of(_parser().read(["generate", "--prompt", "a", *words]), 8).devices

    assert (devices("--ulysses_degree", "2", "--use_cfg_parallel"), devices("--ring_degree", "2")) == ("0-3", "auto")


def test_both_compiling_flags_choose_inductor_and_onediff_says_why(caplog):
    for flag in ("--use_torch_compile", "--use_onediff"):
        assert not caplog.text
        assert generate_request.compiler_of(_parser().read(["generate", "--prompt", "a", flag])) == "inductor"
    assert "OneDiff cannot run" in caplog.text


def test_the_command_shows_its_progress_and_ctrl_c_leaves_no_worker(folder, tmp_path):
    flags = pipelines.flags("flux", model=folder("flux"), devices="cpu", ulysses_degree=2, num_inference_steps=5000)
    with subprocess.Popen(
        [Path(sys.executable).with_name("parallel-dit"), "generate", *flags],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert any("Starting 2 worker(s)" in line for line in command.stderr)
        assert any("/5000" in line and " 0/" not in line for line in command.stderr)
        workers = [child.pid for child in psutil.Process(command.pid).children()]
        command.send_signal(signal.SIGINT)
        assert "Traceback" not in command.stderr.read()
    assert command.returncode == 130 and len(workers) == 2
    wait_for_exit(workers, 0.1)
    assert list(tmp_path.iterdir()) == []


def test_a_16_bit_grey_png_is_the_picture_that_its_8_bit_copy_is(tmp_path):
    greys = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(greys * 257).save(tmp_path / "deep.png")
    image = generate_request.prompts_of(
        Namespace(prompt=["a"], negative_prompt=[], image=tmp_path / "deep.png", last_image=None)
    )["image"]
    assert (np.array(image) == greys[..., None]).all()
