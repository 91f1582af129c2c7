"""Makes a real worker misbehave on cue, from outside the product. See `faults.py`."""

import ctypes
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from support.virtual_gpu.activate import AfterImport


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def count(path, rank, seconds):
    with path.with_suffix(".counts").open("a") as file:
        file.write(str(rank))
    time.sleep(seconds)


def fail():
    raise ZeroDivisionError("a bug in a block")


def run_out_of_memory():
    torch = sys.modules["torch"]
    torch.empty(2**50, device="cuda" if torch.cuda.is_initialized() else "cpu")


def disconnect():
    raise sys.modules["torch"].distributed.DistBackendError("Error while creating shared memory segment")


def cue(moment, rank):
    path = Path(os.environ["TEST_FAULT"])
    fault = json.loads(path.read_text()) if path.exists() else {}
    if fault.get("at") != moment or fault["rank"] not in (None, rank):
        return None
    if fault["unless"] and os.environ.get(fault["unless"]):
        return None
    path.with_suffix(".reached").touch()
    return {
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "segfault": lambda: ctypes.string_at(0),
        "oom": run_out_of_memory,
        "raise": fail,
        "disconnect": disconnect,
        "hang": lambda: time.sleep(3600),
        "spin": lambda: spin(fault["seconds"]),
        "count": lambda: count(path, rank, fault["seconds"][rank]),
        "corrupt": lambda: "corrupt",
        "skip": lambda: "skip",
        "forbid waits": lambda: sys.modules["torch"].cuda.set_sync_debug_mode("error"),
    }[fault["do"]]()


def cue_in_blocks(model, rank):
    """Before the blocks, a step's inputs are copied to the GPU. After them, its result is copied back."""
    cuda = sys.modules["torch"].cuda

    def compute(self, *args, real=model._compute):
        cue("block", rank), cue("blocks", rank)
        return real(self, *args)

    def one_pass(*args, real=model._pass):
        try:
            return real(*args)
        finally:
            if cuda.is_initialized():
                cuda.set_sync_debug_mode("default")

    model._compute, model._pass = compute, one_pass


def cue_at_checkpoints(progress, rank):
    def checkpoint(self, activity, *args, real=progress.checkpoint):
        if activity.startswith("loading"):
            cue("load", rank)
        elif activity in ("in the upscale model", "in the VAE"):
            cue("block", rank)
        return real(self, activity, *args)

    progress.checkpoint = checkpoint


def cue_conv3d(module, rank):
    """TEST_CONV3D stands for a torch whose conv3d wastes memory, so that ComfyUI calls cuDNN directly."""
    torch = sys.modules["torch"]

    def in_cudnn(*args, real=torch.cudnn_convolution, **kwargs):
        if hasattr(out := real(*args, **kwargs), "sharding"):
            cue("conv3d", rank)
        return out

    module.NVIDIA_MEMORY_CONV_BUG_WORKAROUND, torch.cudnn_convolution = True, in_cudnn


def install(rank):
    if os.environ.get("TEST_SAGE"):
        import rival_kernels

        return rival_kernels.install_sage()
    if os.environ.get("TEST_CONV3D"):
        return AfterImport("comfy.ops", lambda module: cue_conv3d(module, rank))
    cue("start", rank)
    import torch

    def all_to_all_single(output, input, *args, real=torch.distributed.all_to_all_single, **kwargs):
        work = real(output, input + 1 if cue("exchange", rank) == "corrupt" else input, *args, **kwargs)
        return SimpleNamespace(wait=lambda: work) if cue("wait for an exchange", rank) == "skip" else work

    def wait_event(stream, event, real=torch.cuda.Stream.wait_event):
        if cue(f"wait in {Path(sys._getframe(1).f_code.co_filename).name}", rank) != "skip":
            real(stream, event)

    def wait_stream(stream, other):
        if cue(f"wait in {sys._getframe(1).f_code.co_name}", rank) != "skip":
            stream.wait_event(other.record_event())

    def memmove(target, source, size, real=ctypes.memmove):
        if not sys._getframe(1).f_code.co_filename.endswith("inbox.py"):
            return real(target, source, size)
        if "corrupt" in (cue("exchange", rank), cue("shared exchange", rank)):
            return ctypes.memset(target, 7, size)
        return real(target, source, size)

    def init_process_group(*args, real=torch.distributed.init_process_group, **kwargs):
        cue("rendezvous", rank)
        return real(*args, **kwargs)

    torch.distributed.all_to_all_single = all_to_all_single
    torch.cuda.Stream.wait_event, torch.cuda.Stream.wait_stream = wait_event, wait_stream
    AfterImport("*.dist_backend.worker.split_model", lambda module: cue_in_blocks(module.SplitModel, rank))
    torch.distributed.init_process_group = init_process_group
    ctypes.memmove = memmove
    AfterImport("*.dist_backend.worker.progress", lambda module: cue_at_checkpoints(module.Progress, rank))
    if free := os.environ.get("TEST_FREE_SHM"):
        shutil.disk_usage = lambda path: SimpleNamespace(free=int(free))
    if os.environ.get("TEST_KERNELS"):
        import rival_kernels

        rival_kernels.install(rank)
