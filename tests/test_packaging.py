"""Each way of installing the pack."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from packaging.requirements import Requirement
from playwright.sync_api import sync_playwright

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui
from support import stand_ins
from support.cases import TOLERANCE, distance
from support.comfy import REPOSITORY, Server
from support.editor import CHROMIUM, FLAGS, PARALLELISE, SMALL, Editor
from support.templates import workflows
from support.workflow import STOCK, Workflow

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def requirements_in(folder):
    lines = (line.partition("#")[0].strip() for line in (folder / "requirements.txt").read_text().splitlines())
    return list(map(Requirement, filter(None, lines)))


def lend_only(requirements, site):
    """Links these installed libraries, and those that they need, into another environment."""
    seen = set()
    for each in requirements:
        if (key := (each.name, *each.extras)) not in seen:
            seen.add(key)
            found = metadata.distribution(each.name)
            for name in {path.parts[0] for path in found.files} - {"..", "__pycache__", *os.listdir(site)}:
                (site / name).symlink_to(found.locate_file(name))
            for needed in map(Requirement, found.requires or ()):
                if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *each.extras)):
                    requirements.append(needed)


@pytest.fixture
def clone(tmp_path):
    """With the changes that are not committed yet."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "recorded")
    shutil.copytree(REPOSITORY, folder := tmp_path / "clone", ignore=ignored)
    return folder


@pytest.mark.rotating("commands")
@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_runs_the_demo_outside_the_checkout(tmp_path, clone, source):
    if source == "git":
        for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t", "commit", "-m", "t"]):
            run("git", *command, cwd=clone)
        package = f"git+{clone.as_uri()}"
    else:
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    venv.create(own := tmp_path / "venv", symlinks=True)
    run(*PIP, "--python", own / "bin" / "python", "install", "--no-deps", package)
    shutil.rmtree(clone)
    (site,) = own.glob("lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"comfyui_parallel_dit"}
    sources = {
        path.relative_to(REPOSITORY) for part in ("dist_backend", "nodes") for path in (REPOSITORY / part).rglob("*.py")
    }
    assert [path for path in sources if not (site / "comfyui_parallel_dit" / path).exists()] == []
    # Lends it torch and the other libraries, but not the editable install.
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert "Largest difference" in run(own / "bin" / "parallel-dit", "demo", "--steps", "1", cwd=tmp_path)
    assert (tmp_path / "parallel-dit-demo" / "two-workers.png").exists()


def test_the_wheel_lists_every_package():
    listed = re.findall(r'^    "comfyui_parallel_dit\.([\w.]+)",', (REPOSITORY / "pyproject.toml").read_text(), re.M)
    found = [path for part in ("benchmarks", "dist_backend", "nodes") for path in REPOSITORY.glob(f"{part}/**/*.py")]
    assert set(listed) == {".".join(path.parent.relative_to(REPOSITORY).parts) for path in found}


@pytest.mark.comfyui
def test_the_requirements_leave_torch_and_comfyuis_pins_alone():
    ours, theirs = (
        {each.name.lower(): each.specifier for each in requirements_in(folder)}
        for folder in (REPOSITORY, find_comfyui())
    )
    assert not ours["torch"]
    bounds = {f"{name}{each}" for name in ours.keys() & theirs.keys() for each in ours[name] if each.operator != ">="}
    assert bounds == {"transformers<99"}
    files = "-r", REPOSITORY / "requirements.txt", "-r", find_comfyui() / "requirements.txt"
    assert json.loads(run(*PIP, "install", "--dry-run", "--no-index", "--report", "-", *files))["install"] == []


def readme_install(python, pack, *flags):
    (line,) = re.findall(r"^python (-m pip install .*)", (REPOSITORY / "README.md").read_text(), re.MULTILINE)
    arguments = line.replace("ComfyUI/custom_nodes/ComfyUI-ParallelDiT", str(pack)).split()
    return run(python, *arguments, "--quiet", *flags)


@pytest.mark.rotating("commands")
@pytest.mark.slow
@pytest.mark.parametrize("transformers", ["4.57.*", "5.*"])
def test_the_readmes_install_breaks_nothing_and_gives_the_command(tmp_path, clone, transformers):
    venv.create(own := tmp_path / "venv", symlinks=True)
    python, (site,) = own / "bin" / "python", own.glob("lib/*/site-packages")
    (lent := tmp_path / "lent").mkdir()
    # Links stand in for an installed torch, and for whatever else the two versions of transformers agree on.
    absent = re.compile("transformers|tokenizers|huggingface|diffusers|gguf|kernels|accelerate|.*_dit")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not absent.match(path.name) and path.name != "__pycache__":
            (lent / path.name).symlink_to(path)
    (site / "libraries.pth").write_text(str(lent))

    def installed():
        return set(run(python, "-m", "pip", "freeze").splitlines())

    run(python, *PIP[1:], "install", "--no-compile", f"transformers=={transformers}")
    before = installed()
    readme_install(python, clone, "--no-compile")
    assert before <= installed()
    run(python, "-m", "pip", "check")
    run(python, "-c", "from transformers import CLIPTokenizer")
    assert "kernel torch_cpu: works" in run(own / "bin" / "parallel-dit", "doctor", cwd=tmp_path)


def test_the_folder_runs_as_the_command_with_nothing_installed(tmp_path, clone):
    (tmp_path / "comfyui_parallel_dit.py").write_text("raise ImportError('not installed')")
    output = run(sys.executable, clone, "plan", "--help", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "--devices" in output


@pytest.mark.rotating("more processes")
@pytest.mark.comfyui
@pytest.mark.slow
def test_a_plain_clone_gives_working_nodes_where_the_package_is_not_installed(tmp_path, clone):
    (tmp_path / "comfyui_parallel_dit.py").write_text("raise ImportError('not installed')")
    with Server(tmp_path / "comfyui", gpus=0, environment={"PYTHONPATH": str(tmp_path)}, pack=clone) as server:
        ours, stock = (Workflow(server, "flux_dev", config).sample().run() for config in ({}, STOCK))
    assert distance(ours, stock) < TOLERANCE


@pytest.mark.rotating("commands")
@pytest.mark.comfyui
@pytest.mark.browser
@pytest.mark.slow
def test_the_registrys_archive_runs_a_converted_template_with_only_its_requirements(tmp_path, clone, monkeypatch):
    venv.create(tool := tmp_path / "tool", symlinks=True)
    run(*PIP, "--python", tool / "bin" / "python", "install", "--no-compile", "comfy-cli")
    shutil.copy(REPOSITORY / ".comfyignore", clone)
    for command in (["init"], ["add", "."]):
        run("git", *command, cwd=clone)
    offline = os.environ | {"HOME": str(tmp_path), "DO_NOT_TRACK": "1", "COMFY_NO_UPDATE_CHECK": "1"}
    run(tool / "bin" / "comfy", "--skip-prompt", "node", "pack", cwd=clone, env=offline)
    with zipfile.ZipFile(clone / "node.zip") as archive:
        archive.extractall(pack := tmp_path / "pack")
    assert not (pack / "tests").exists() and (pack / "LICENSE").exists()

    venv.create(own := tmp_path / "venv", symlinks=True)
    lend_only(requirements_in(pack) + requirements_in(find_comfyui()), *own.glob("lib/*/site-packages"))
    with monkeypatch.context() as patched:
        patched.setattr(sys, "executable", str(own / "bin" / "python"))
        patched.delenv("PYTHONPATH", raising=False)
        assert "--cards" in run(sys.executable, pack, "plan", "--help", cwd=tmp_path)
        server = Server(tmp_path / "comfyui", gpus=0, pack=pack)
    with server, sync_playwright() as driver:
        stand_ins.write(server)
        editor = Editor(driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS), server)
        editor.open(workflows()["flux_dev_full_text_to_image"])
        editor.type_in(**SMALL)
        editor.choose(PARALLELISE)
        server.finish(server.queue(editor.prompt()))
        assert server.status()["way"]["engine"] == "comfyui" and list((server.folder / "output").rglob("*.png"))


@pytest.mark.comfyui
def test_comfyui_reads_the_registrys_metadata():
    script = "import sys; from comfy_config.config_parser import extract_node_configuration as read; "
    script += "print(read(sys.argv[1]).model_dump_json())"
    found = json.loads(run(sys.executable, "-c", script, os.fspath(REPOSITORY), cwd=find_comfyui()))
    assert (found["project"]["name"], found["tool_comfy"]["display_name"]) == ("comfyui-parallel-dit", "Parallel DiT")
    assert re.fullmatch(r"\d+\.\d+\.\d+", found["project"]["version"])
    assert found["project"]["supported_accelerators"] == ["GPU :: NVIDIA CUDA", "GPU :: AMD ROCm"]
    assert ElementTree.fromstring(unquote(found["tool_comfy"]["icon"].partition(",")[2])).get("width") == "400"
    assert found["project"]["supported_comfyui_version"] == ">=0.27.0"


def test_nothing_installs_at_run_time_and_no_script_makes_code_or_markup_of_text():
    for path in (*REPOSITORY.glob("nodes/**/*.py"), *REPOSITORY.glob("dist_backend/**/*.py")):
        assert not re.search(r"""["'](pip|uv|conda)["']|import (ensure)?pip|os\.system\(""", path.read_text()), path
    scripts = list(Path(REPOSITORY, "web").glob("*.js"))
    assert scripts
    for path in scripts:
        assert not re.search(r"\beval\b|new Function|(inner|outer|Adjacent)HTML|https?://", path.read_text()), path
