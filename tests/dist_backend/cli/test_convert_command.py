"""`parallel-dit convert`, and how `parallel-dit plan` finds a model."""

import json
import math
from pathlib import Path

import av
import pytest
from PIL import Image, PngImagePlugin

from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.cli.model_names import find_model
from comfyui_parallel_dit.dist_backend.errors import InputError
from support.graphs import FLUX, Graph, chain
from support.models import write_model


@pytest.fixture
def folder(tmp_path):
    graph, folder = Graph(), tmp_path / "mine"
    graph.add("KSampler", model=graph.add("UNETLoader", FLUX, title="Modèle"))
    (folder / "api").mkdir(parents=True)
    (folder / "editor.json").write_text(json.dumps(graph.saved, ensure_ascii=False), encoding="utf-8-sig")
    (folder / "api" / "flux 1.0.json").write_text(json.dumps(graph.as_api()))
    (folder / "settings.json").write_text('{"theme": "dark"}')
    return folder


def contents(folder):
    return {each.relative_to(folder).as_posix(): json.loads(each.read_bytes()) for each in folder.rglob("*.json")}


def test_a_folder_in_both_formats_is_converted_beside_the_originals_and_only_once(folder, capsys):
    before = contents(folder)
    for _ in range(2):
        assert main(["convert", str(folder)]) == 0
    after, printed = contents(folder), capsys.readouterr()
    assert after.keys() - before.keys() == {"editor.parallel.json", "api/flux 1.0.parallel.json"}
    assert all(after[name] == before[name] for name in before)
    assert after["api/flux 1.0.parallel.json"]["1"]["class_type"] == "ParallelDiTLoader"
    assert f"Modèle #1 ({FLUX}) runs in parallel." in printed.out and "settings.json: skipped" in printed.err


def test_a_folder_goes_to_another_and_back_in_place(folder, tmp_path):
    before, output = contents(folder), tmp_path / "ours"
    assert main(["convert", str(folder), "--dry-run"]) == 0
    assert main(["convert", str(folder), "--output", str(output)]) == 0
    assert contents(folder) == before and contents(output)["editor.json"] != before["editor.json"]
    assert main(["convert", str(output), "--to", "stock", "--in-place"]) == 0
    assert contents(output) == {name: each for name, each in before.items() if name != "settings.json"}


@pytest.mark.parametrize("text", ['{"nodes": [', json.dumps(chain("UNETLoader") | {"links": [[1]]})])
def test_a_damaged_file_is_named_and_left_as_it_was_and_the_others_are_converted(folder, capsys, text):
    (folder / "damaged.json").write_text(text)
    assert main(["convert", str(folder), "--in-place"]) == 1
    printed = capsys.readouterr()
    assert (folder / "damaged.json").read_text() == text and "damaged.json: This is not" in printed.err
    assert "2 of 4 file(s) converted, and 1 failed." in printed.out


@pytest.fixture
def comfyui(tmp_path):
    for name in ("unet/wan/a.gguf", "diffusion_models/wan/a.safetensors", "checkpoints/Flux.1.safetensors"):
        (tmp_path / "models" / name).parent.mkdir(parents=True)
        (tmp_path / "models" / name).touch()
    (tmp_path / "disk" / "two").mkdir(parents=True)
    (tmp_path / "extra_model_paths.yaml").write_text("mine:\n  base_path: disk\n  unet: |\n    one\n    two\n")
    return tmp_path


def test_a_model_is_found_by_its_name_with_or_without_its_folder_and_extension(comfyui):
    def found(name):
        return find_model(Path(name), comfyui).relative_to(comfyui / "models").as_posix()

    assert found("wan\\a.gguf") == found("a.gguf") == "unet/wan/a.gguf"
    assert found("flux.1") == "checkpoints/Flux.1.safetensors"
    with pytest.raises(InputError, match=r"Several models are called a: wan/a.gguf"):
        found("a")
    with pytest.raises(InputError, match=r"Is it Flux\.1\.safetensors"):
        found("flux1.safetensors")


def test_plan_takes_a_name_in_an_extra_folder_and_a_gpu_as_people_write_it(comfyui, capsys):
    write_model("wan_t2v", comfyui / "disk" / "two" / "mine.safetensors")
    for gpu, name in (("3090", "rtx3090"), ("RTX 5090", "rtx5090"), ("RTX PRO 6000", "rtxpro6000")):
        assert main(["plan", "mine", "--comfyui", str(comfyui), "--gpu", gpu, "--simulate", "2"]) == 0
        assert f"Simulated {name}" in capsys.readouterr().out


def test_a_folder_that_has_been_converted_goes_back_to_stock(folder):
    before = contents(folder)
    (folder / "editor.stock.json").write_text(json.dumps(before["editor.json"]))
    for to in ("parallel", "stock", "parallel"):
        assert main(["convert", str(folder), "--to", to]) == 0
    after = contents(folder)
    assert after["api/flux 1.0.stock.json"] == before["api/flux 1.0.json"] and len(after) == len(before) + 4


@pytest.mark.parametrize("where", [[], ["--output", "ours"]])
def test_a_conversion_that_has_been_edited_is_replaced_only_on_request(folder, capsys, monkeypatch, where):
    monkeypatch.chdir(folder)
    command, target = ["convert", "editor.json", *where], Path("ours/editor.json" if where else "editor.parallel.json")
    assert main(command) == 0
    converted = target.read_text()
    target.write_text(edited := converted.replace("Modèle", "Mine"))
    assert main(command) == 1 and target.read_text() == edited and "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0 and target.read_text() == converted


def write_media(path, tags):
    """A picture has a text for each tag. A video has them all in its comment, as from Video Helper Suite."""
    picture, info = Image.new("RGB", (16, 16)), PngImagePlugin.PngInfo()
    if path.suffix.lower() == ".png":
        for name, each in tags.items():
            info.add_text(name, json.dumps(each))
        return picture.save(path, pnginfo=info)
    with av.open(path, "w", options={"movflags": "use_metadata_tags"}) as video:
        video.metadata["comment"] = json.dumps(tags)
        stream = video.add_stream("h264", rate=1)
        stream.width = stream.height = 16
        video.mux([*stream.encode(av.VideoFrame.from_image(picture)), *stream.encode()])


@pytest.mark.parametrize("name", ["a.PNG", "a.mp4"])
def test_a_picture_or_video_gives_what_its_workflow_would(folder, tmp_path, capsys, name):
    saved, path = contents(folder), tmp_path / name
    assert main(["convert", str(folder)]) == 0
    prompt = {at: node | {"is_changed": [math.nan]} for at, node in saved["api/flux 1.0.json"].items()}
    for tags, like in (
        ({"prompt": prompt}, "api/flux 1.0"),
        ({"prompt": prompt, "workflow": saved["editor.json"]}, "editor"),
    ):
        write_media(path, tags)
        assert main(["convert", str(path), "--overwrite"]) == 0
        assert contents(tmp_path)[f"{path.stem}.parallel.json"] == contents(folder)[f"{like}.parallel.json"]
    whole = path.read_bytes()
    assert main(["convert", str(path), "--in-place"]) == 1 and path.read_bytes() == whole
    path.write_bytes(whole[:30])
    assert main(["convert", str(path)]) == 1 and "Download or save it again" in capsys.readouterr().err
    write_media(path, {})
    assert main(["convert", str(path)]) == 1 and "no workflow in this file" in capsys.readouterr().err


def test_a_picture_and_another_workflow_of_its_name_each_get_a_file(folder):
    write_media(folder / "editor.png", {"prompt": contents(folder)["api/flux 1.0.json"]})
    write_media(folder / "photo.png", {})
    for _ in range(2):
        assert main(["convert", str(folder)]) == 0
    after = contents(folder)
    assert (
        "nodes" in after["editor.parallel.json"]
        and after["editor.png.parallel.json"] == after["api/flux 1.0.parallel.json"]
    )


def test_plan_reads_a_picture(comfyui, capsys):
    write_model("wan_t2v", comfyui / "disk" / "two" / "mine.safetensors")
    write_media(
        comfyui / "a.png", {"prompt": {"1": {"class_type": "UNETLoader", "inputs": {"unet_name": "mine.safetensors"}}}}
    )
    assert main(["plan", str(comfyui / "a.png"), "--comfyui", str(comfyui), "--cards", "4090,3060"]) == 0
    assert "mine.safetensors: 2 block(s)" in capsys.readouterr().out
