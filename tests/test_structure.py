"""Rules about the code itself."""

import ast
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention.choice import Kernels
from comfyui_parallel_dit.dist_backend.parallel.group import Group
from comfyui_parallel_dit.dist_backend.parallel.mesh import Axes
from comfyui_parallel_dit.dist_backend.parallel.meter import Meter
from comfyui_parallel_dit.dist_backend.protocol.messages import Call
from comfyui_parallel_dit.dist_backend.weights.files import read_header
from comfyui_parallel_dit.dist_backend.worker.assembly import Precision, assemble
from comfyui_parallel_dit.dist_backend.worker.model import LoadedModel
from support import recordings

ROOT = Path(__file__).parents[1]
SOURCES = sorted([*(ROOT / "dist_backend").rglob("*.py"), *(ROOT / "nodes").rglob("*.py")])
SHARED = {
    "errors",
    "limits",
    "config",
    "plan",
    "placement",
    "system",
    "typed",
    "config_data",
    "cost",
    "planner",
    "shares",
    "shortcuts",
    "calibration",
    "roles",
    "requirements",
    "devices",
    "pools",
}
# What each part may import, besides itself and `SHARED`.
ALLOWED = {
    "nodes": {"pool", "protocol", "weights", "families", "templates"},
    "cli": {"pool", "bench", "demo", "families", "weights", "templates", "cluster", "pipelines", "scale", "worker"},
    "cluster": {"pool", "protocol"},
    "pipelines": {"pool", "weights", "families", "protocol"},
    "templates": {"families"},
    "bench": {
        "demo",
        "pool",
        "protocol",
        "families",
        "weights",
        "worker",
        "scale",
        "attention",
        "parallel",
        "transport",
    },
    "demo": {"pool"},
    "pool": {"protocol", "weights"},
    "worker": {
        "protocol",
        "parallel",
        "attention",
        "families",
        "weights",
        "storage",
        "autoencoders",
        "accel",
        "transport",
    },
    "accel": {"attention", "families", "protocol", "storage"},
    "autoencoders": {"weights"},
    "storage": {"protocol", "weights"},
    "parallel": {"transport", "attention", "families", "weights"},
    "attention": {"protocol"},
    "families": {"weights", "attention"},
}


def part_of(names):
    return names[1] if names[0] == "dist_backend" and len(names) > 1 else names[0]


def imports(path):
    """The parts of this package, and the outside modules, that a file imports."""
    package, inside, outside = path.relative_to(ROOT).parts[:-1], set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            outside |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            outside.add(node.module)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1], *(node.module or "").split(".")]
            inside |= {part_of([*filter(None, base), alias.name]) for alias in node.names}
    return inside, outside


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way_and_nothing_is_unpickled(path):
    part = part_of(path.relative_to(ROOT).with_suffix("").parts)
    inside, outside = imports(path)
    assert inside <= {part} | SHARED | ALLOWED.get(part, set())
    banned = {"pickle", "multiprocessing", "comfyui_parallel_dit", "dist_backend"}
    if part != "nodes":
        banned |= {"comfy", "comfy_api", "folder_paths", "nodes", "server"}
    # That file takes the HMAC challenge from it, and nothing that unpickles.
    outside -= {"multiprocessing.connection"} if path.name == "connection.py" else set()
    assert not {name.partition(".")[0] for name in outside} & banned
    assert part not in ("families", "autoencoders") or not any(name.startswith("torch.distributed") for name in outside)
    calls = {ast.unparse(node.func) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)}
    assert not calls & {"eval", "exec", "torch.load"}


def run_alone(model_file, change):
    cpu, meter = torch.device("cpu"), Meter()
    parts = assemble(read_header(str(model_file("wan_t2v"))), Precision(torch.float32, torch.float32), cpu)
    parts.residence.place(1, None, 1.0, lambda place: None)
    parts = replace(parts, family=change(parts.family, parts.module) or parts.family)
    alone = Group(None, meter)
    mesh = SimpleNamespace(world=alone, meter=meter, arranged=lambda *shape: Axes(alone, 0, *[alone] * 5, leads=True))
    call = Call("", "forward", [recordings.load("wan_t2v")["inputs"]], [], {}, {}, "auto")
    LoadedModel(parts, Kernels(cpu), lambda place, peers: True, None).run(
        call, lambda value, device: value, mesh, print
    )


def test_an_attention_that_a_family_does_not_list_is_an_error(model_file):
    with pytest.raises(RuntimeError, match="its record does not list"):
        run_alone(model_file, lambda family, module: replace(family, attention={}))


def test_an_attention_that_escapes_interception_is_an_error(model_file):
    with pytest.raises(RuntimeError, match=r"blocks.1.attn1 attended without"):
        run_alone(model_file, lambda family, module: module.blocks[1].attn1.set_processor(lambda attn, x, *rest: x))
