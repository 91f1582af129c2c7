"""Python processes that can import this pack, whether or not it is installed."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ...dist_backend.utils import system

ROOT = Path(__file__).resolve().parents[2]
# Not PYTHONPATH, which the Python of ComfyUI's portable build ignores.
_RUN_MODULE = """
import pathlib, runpy, sys
root, module = pathlib.Path(sys.argv.pop(1)), sys.argv.pop(1)
runpy.run_path(str(root / "dist_backend/worker/boot.py"))["load_package"]("comfyui_parallel_dit", root, root)
runpy.run_module(module, run_name="__main__", alter_sys=True)
"""


def module_command(module: str, *arguments: str) -> list[str]:
    """The equivalent of `python -m module arguments`, with this copy of the pack importable."""
    return [sys.executable, "-c", _RUN_MODULE, str(ROOT), module, *arguments]


@contextlib.contextmanager
def start_module(module: str, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    """Run a module with the repository as its working folder. The process is killed when the `with` block ends."""
    with subprocess.Popen(
        module_command(module, *arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=ROOT,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"},
        encoding="utf-8",
        errors="replace",
        **system.tied_to_parent(),
    ) as child:
        try:
            yield child
        finally:
            child.kill()
