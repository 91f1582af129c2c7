"""Compiling `csrc/`, once for each version of it and of torch."""

import functools
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent / "csrc"
_TORCH = Path(torch.__file__).parent
# The wheels that come with torch have the real headers. CUDA's own lacks a part that Triton's has.
_HEADERS = [
    _TORCH / "include",
    *(_TORCH.parent / each / "include" for each in ("nvidia/cu13", "nvidia/nccl", "triton/backends/nvidia")),
]
_COMPILER = ["g++", "-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC"]


def unavailable() -> str | None:
    """Why this machine cannot have virtual GPUs, or None if it can."""
    if sys.platform != "linux":
        return "virtual GPUs need Linux"
    if not shutil.which(_COMPILER[0]):
        return "virtual GPUs need gcc's C++ compiler, g++"
    if not (torch.version.cuda or "").startswith("13.") or not all(each.is_dir() for each in _HEADERS):
        return "virtual GPUs need a CUDA 13 build of torch, installed by pip"
    return None


@functools.cache
def libraries() -> Path:
    """The folder with the built libraries."""
    sources = [Path(__file__), *sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(b"".join([torch.__version__.encode(), *(each.read_bytes() for each in sources)]))
    folder = Path(__file__).resolve().parents[3] / "build" / "virtual-gpu" / digest.hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Several test processes may build at once. None must see a half-built folder.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _build(draft := Path(scratch) / "draft")
            if not folder.exists():
                draft.rename(folder)
    return folder


def _build(folder: Path) -> None:
    def link(name: str, *inputs: str | Path) -> None:
        headers = [f"-isystem{each}" for each in _HEADERS]
        command = [*_COMPILER, *headers, "-Wl,--no-as-needed", *inputs, f"-Wl,-soname,{name}", "-o", name]
        subprocess.run(command, cwd=folder, check=True)

    folder.mkdir()
    kernels = _SOURCES / "kernels.cpp"
    link("libcuda.so.1", *sorted(set(_SOURCES.glob("*.cpp")) - {kernels}), "-Wl,-Bsymbolic")
    # Programs open NVML by this name. Its calls are in the library above.
    link("libnvidia-ml.so.1", "libcuda.so.1")
    link("libkernels.so", kernels, "libcuda.so.1", f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10_cuda", "-lc10")
