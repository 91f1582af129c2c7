"""Rules about the code that import-linter cannot hold. Its own are in pyproject.toml."""

import ast

import pytest

from support.comfy import REPOSITORY

SOURCES = [path for part in ("dist_backend", "nodes") for path in sorted((REPOSITORY / part).rglob("*.py"))]
SOURCES.append(REPOSITORY / "worker_main.py")


def lines_that_use(path, names):
    found = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            found.append(node.module)
        elif isinstance(node, ast.Call):
            found.append(ast.unparse(node.func))
        elif isinstance(node, ast.ClassDef):
            found += map(ast.unparse, node.bases)
    return [f"{path.name}: {each}" for each in found if f"{each}.".startswith(tuple(f"{name}." for name in names))]


@pytest.mark.parametrize(
    ("folder", "names", "allowed"),
    [
        # That file takes the HMAC challenge from it, and nothing that unpickles.
        ("", "multiprocessing eval exec torch.load", ["connection.py: multiprocessing.connection"]),
        # Only the mirror does, and a worker that is reached over a socket refuses to open that.
        (
            "",
            "pickle.load pickle.loads pickle.Unpickler",
            ["opaque.py: pickle.Unpickler", "update.py: pickle.Unpickler"],
        ),
        ("dist_backend", "pickle cloudpickle", []),
        # ComfyUI imports the pack under its folder's name, which the user chooses.
        ("", "comfyui_parallel_dit dist_backend", []),
    ],
    ids=[
        "nothing is run",
        "little is unpickled",
        "the backend has no pickle",
        "imports are relative",
    ],
)
def test_a_name_is_not_used(folder, names, allowed):
    paths = [path for path in SOURCES if path.is_relative_to(REPOSITORY / folder)]
    assert paths and [line for path in paths for line in lines_that_use(path, names.split())] == allowed
