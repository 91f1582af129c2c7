import contextlib
import functools
import os
from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import WorkerError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import make_plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from support.cases import AXES, SPLITS
from support.virtual_gpu import MACHINE_VARIABLE
from support.virtual_gpu.machine import VirtualGpus

# Where a test has one of these parameters, `parallel-dit report` has time for these values. Two workers serve all.
ESSENTIAL = {
    "split": {"ulysses2", "ring2"},
    "axis": {"tensor", "pipefusion"},
    "name": {"wan", "flux"},
    "backend": {"cudagraphs"},
}


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    given = getattr(item, "callspec", None)
    if not given or all(value in ESSENTIAL[name] for name, value in given.params.items() if name in ESSENTIAL):
        item.add_marker(pytest.mark.essential)


class Gpus:
    """This machine's GPUs, real or virtual, and a pool for each number of workers. Ranks may share a GPU."""

    def __init__(self, count, pools):
        self.count, self.are_virtual = count, MACHINE_VARIABLE in os.environ
        self._pools = functools.cache(lambda devices: pools.enter_context(Pool()))
        self._refused = set()

    def devices(self, workers):
        return tuple(f"cuda:{rank % self.count}" for rank in range(workers))

    def running(self, split, **changes):
        """The pool for that split, and its plan."""
        degrees = make_plan(ParallelConfig("cpu", **(SPLITS | AXES)[split]))
        plan = replace(degrees, devices=self.devices(len(degrees.devices)), **changes)
        pool = self._pools(plan.devices)
        if len(plan.devices) > self.count and plan.devices not in self._refused and not pool.running_plan():
            try:
                pool.examine(plan)
            except WorkerError as error:
                if "Duplicate GPU" not in str(error) and "same GPU" not in str(error):
                    raise
                self._refused.add(plan.devices)
        if plan.devices in self._refused:
            pytest.skip("this NCCL does not allow several ranks on one GPU")
        return pool, plan

    @functools.cached_property
    def kernels(self):
        """For each attention kernel that suits the first GPU, why it cannot be used, or None."""
        pool, plan = self.running("ulysses2" if self.count > 1 else "one_worker")
        return pool.examine(plan)[0]["kernels"]


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        if not (count := torch.cuda.device_count()):
            # The newest kind, which has every quantised kernel.
            virtual = VirtualGpus(tmp_path_factory.mktemp("gpus"), count := 4, capability=120)
            stack.enter_context(virtual.for_new_processes())
        # The oracle computes in true fp32, and cuDNN would use TF32 for Wan's patch embedding.
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        torch.backends.cudnn.allow_tf32 = False
        yield Gpus(count, stack)
