"""Running a test's body in a process that has imported ComfyUI, which must not get into pytest's own."""

import functools
import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui


def with_comfyui(test):
    """The process reads the test's file without importing it, so its code counts as a node pack's."""

    @functools.wraps(test)
    def run_there(**arguments):
        _process().submit(_run, test.__code__.co_filename, test.__name__, arguments).result()

    return run_there


def stop():
    _process().shutdown()
    _process.cache_clear()


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_comfyui)


def _import_comfyui():
    sys.path.insert(0, str(find_comfyui()))
    from comfy.cli_args import args

    args.cpu = True


@functools.cache
def _globals_of(file):
    return runpy.run_path(file, run_name="a test's pack")


def _run(file, name, arguments):
    _globals_of(file)[name].__wrapped__(**arguments)
