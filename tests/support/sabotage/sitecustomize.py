"""Makes a real worker misbehave on cue, from outside the product. Python runs this at start-up. See `faults.py`."""

import builtins
import ctypes
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def fail():
    raise ZeroDivisionError("a bug in a block")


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
        "oom": lambda: sys.modules["torch"].empty(2**50),
        "raise": fail,
        "disconnect": disconnect,
        "hang": lambda: time.sleep(3600),
        "spin": lambda: spin(fault["seconds"]),
        "corrupt": lambda: "corrupt",
    }[fault["do"]]()


def install(rank):
    if os.environ.get("TEST_SAGE"):
        import rival_kernels

        return rival_kernels.install_sage()
    cue("start", rank)
    import torch

    def before_module(module, arguments):
        if type(module).__name__.endswith("Block"):
            cue("block", rank)

    def all_to_all_single(output, input, *args, real=torch.distributed.all_to_all_single, **kwargs):
        return real(output, input + 1 if cue("exchange", rank) == "corrupt" else input, *args, **kwargs)

    def memmove(target, source, size, real=ctypes.memmove):
        if not sys._getframe(1).f_code.co_filename.endswith("inbox.py"):
            return real(target, source, size)
        if "corrupt" in (cue("exchange", rank), cue("shared exchange", rank)):
            return ctypes.memset(target, 7, size)
        return real(target, source, size)

    def init_process_group(*args, real=torch.distributed.init_process_group, **kwargs):
        cue("rendezvous", rank)
        return real(*args, **kwargs)

    def open_file(*args, real=builtins.open, **kwargs):
        if sys._getframe(1).f_code.co_filename.endswith("reader.py"):
            cue("load", rank)
        return real(*args, **kwargs)

    torch.nn.modules.module.register_module_forward_pre_hook(before_module)
    torch.distributed.all_to_all_single = all_to_all_single
    torch.distributed.init_process_group = init_process_group
    ctypes.memmove = memmove
    builtins.open = open_file
    if free := os.environ.get("TEST_FREE_SHM"):
        shutil.disk_usage = lambda path: SimpleNamespace(free=int(free))
    if os.environ.get("TEST_KERNELS"):
        import rival_kernels

        rival_kernels.install(rank)


if len(sys.orig_argv) > 2 and sys.orig_argv[-2].endswith("boot.py"):
    install(int(sys.orig_argv[-1]))
