"""Giving this process the virtual GPUs. It must not have imported torch yet."""

import ctypes
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import LIBRARIES_VARIABLE, RACES_VARIABLE, WINDOWS_VARIABLE


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """Its symbols win over those of any library that is loaded later, such as libcudart and libnccl."""
    return ctypes.CDLL(os.path.join(os.environ[LIBRARIES_VARIABLE], name), ctypes.RTLD_GLOBAL)


class AfterImport:
    """Calls a function on each module whose name matches, once it has been imported."""

    def __init__(self, pattern: str, action: Callable[[ModuleType], object]) -> None:
        self._pattern, self._action, self._is_searching = pattern, action, False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self._is_searching or not fnmatchcase(name, self._pattern):
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def _import(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _is_comfyui() -> bool:
    return sys.orig_argv[1:2] == ["main.py"]


def _after_torch(torch: ModuleType) -> None:
    load("libkernels.so").virtual_gpu_replace_kernels()
    _import("aten")
    if (races := os.environ.get(RACES_VARIABLE)) and not _is_comfyui():
        _import("sanitizer").enable(races)


def _as_on_windows() -> None:
    if _is_comfyui():
        # ComfyUI's own code does this there.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    AfterImport("*.dist_backend.utils.system", lambda system: setattr(system, "IS_WINDOWS", True))
    AfterImport("torch", lambda torch: setattr(torch.distributed, "is_nccl_available", lambda: False))


def activate() -> None:
    # torch has Triton kernels of its own for a few of aten's operations.
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"
    load("libcuda.so.1")
    load("libnvidia-ml.so.1")
    # torch cannot be imported here, because ComfyUI first sets variables for it.
    AfterImport("torch", _after_torch)
    AfterImport("comfy_kitchen", lambda module: _import("raw_kernels").replace_kitchens())
    AfterImport("triton", lambda module: _import("raw_kernels").interpret_tritons())
    if WINDOWS_VARIABLE in os.environ:
        _as_on_windows()
