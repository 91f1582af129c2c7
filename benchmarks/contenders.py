"""The contenders that are timed: our pool, independent pools, and rivals. Each runs one step when asked."""

import contextlib
import functools
import json
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Protocol

import psutil
import torch

from ..dist_backend.errors import ParallelDiTError
from ..dist_backend.pipelines.folder_model import FolderModel
from ..dist_backend.planning.advice import Advice, advise
from ..dist_backend.planning.cost import Split, Work
from ..dist_backend.planning.plan import Plan
from ..dist_backend.pool import Pool
from ..dist_backend.pool.engine_session import Shortcuts
from ..dist_backend.pool.environment import worker_environment
from ..dist_backend.protocol import messages
from ..dist_backend.protocol.codec import pack_message, read_message, write_frame
from ..dist_backend.utils import system
from ..dist_backend.utils.devices import as_seen_by
from ..dist_backend.weights import estimate
from ..dist_backend.weights.files import read_header
from .flux_workload import FluxWorkload
from .report.children import module_command
from .rival import ABSENT, Setup
from .workloads import Workload


@dataclass(frozen=True)
class Step:
    output: torch.Tensor
    # Both are the largest of any worker. The bytes sent are unknown for a rival on GPUs.
    sent_bytes: int | None
    peak_bytes: int
    # How many forwards this was.
    count: int = 1
    # The peak, less what was in use before the step.
    activation_bytes: int = 0


class Contender(Protocol):
    def step(self) -> Step: ...


class NotInstalled(Exception):
    pass


def plan_of(split: Split, devices: Sequence[str]) -> Plan:
    """A plan that leaves the planner no other split."""
    return Plan(tuple(devices[: split.workers]), split.ulysses, split.ring, data=split.rows, exchange=split.exchange)


def advice_for(pool: Pool, plan: Plan, workload: Workload, path: Path, batch: int = 1) -> Advice:
    """What `parallel-dit plan` would say."""
    header, work = read_header(str(path)), Work(batch, {"image": workload.tokens, "text": workload.text_tokens})
    shape = estimate.shape_of(header, workload.torch_dtype.itemsize)
    return advise(plan, estimate.footprint_of(header, shape), shape, work, pool.devices(plan, workload.torch_dtype))


# Contenders on one pool share a model's weights.
model_on = functools.cache(FolderModel)


class Ours:
    """diffusers' class on our pool. It is timed from the parent, so sending the latent and the result is included."""

    def __init__(self, pool: Pool, plan: Plan, workload: Workload, path: Path, batch: int = 1) -> None:
        self._pool, self._plan, self.model = pool, plan, model_on(pool, workload.folder_of(path), workload.torch_dtype)
        self.inputs = workload.arguments(*(torch.cat([each] * batch) for each in workload.inputs()))

    def forward(self, shortcuts: Shortcuts | None = None) -> torch.Tensor:
        return self.model.call(self._plan, self.inputs, shortcuts)

    def step(self) -> Step:
        output = self.forward()
        return Step(output, self.most("sent_bytes"), self.most("peak_bytes"), len(output))

    def most(self, figure: str) -> int:
        return max(worker[figure] or 0 for worker in self._pool.status()["workers"])


class Independent:
    """Separate one-worker pools, each taking a whole step at the same moment: the most that the machine can do."""

    def __init__(self, each: Sequence[Contender]) -> None:
        self._each = each

    def step(self) -> Step:
        with ThreadPoolExecutor(len(self._each)) as threads:
            steps = list(threads.map(lambda contender: contender.step(), self._each))
        return Step(steps[0].output, 0, max(step.peak_bytes for step in steps), sum(step.count for step in steps))


@dataclass(frozen=True)
class Watched:
    """Notes the workers' mean share of each step spent waiting, for the link or for each other."""

    ours: Contender
    pool: Pool
    shares: list[float] = field(default_factory=list)

    def step(self) -> Step:
        step, workers = self.ours.step(), self.pool.status()["workers"]
        waiting, computing = (sum(each[name] for each in workers) for name in ("wait_seconds", "compute_seconds"))
        self.shares.append(waiting / (waiting + computing))
        return step


class Rival:
    def __init__(self, command: str, devices: Sequence[str], workload: Workload, path: Path) -> None:
        """`command` is a module of this package that calls `serve`, and then its arguments."""
        self._devices = devices
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._processes = []
        is_flux = isinstance(workload, FluxWorkload)
        for rank in range(len(devices)):
            device = as_seen_by(devices, rank)[rank]
            setup = Setup(workload, str(path), device, rank, len(devices), f"{path}.rendezvous", is_flux)
            self._processes.append(
                subprocess.Popen(
                    module_command(*f"{__package__}.{command}".split(), json.dumps(asdict(setup))),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    cwd=path.parent,
                    env=worker_environment(devices, rank, peer_to_peer=True),
                )
            )
        self.pid = self._processes[0].pid

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()
        self._log.close()

    def step(self) -> Step:
        before = _loopback_bytes()
        try:
            for process in self._processes:
                assert process.stdin is not None
                write_frame(process.stdin, pack_message(1, messages.EndRun()))
            answers = [read_message(process.stdout)[1] for process in self._processes if process.stdout]
        except (EOFError, BrokenPipeError):
            raise self._failure() from None
        done = [answer for answer in answers if isinstance(answer, messages.Done)]
        sent = None
        if len(done) == 1:
            sent = 0
        elif self._devices[0] == "cpu":
            sent = (_loopback_bytes() - before) // len(done)
        peak = max(answer.stats.peak_bytes for answer in done)
        activations = max(answer.stats.activation_bytes for answer in done)
        return Step(done[0].value, sent, peak, activation_bytes=activations)

    def _failure(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._processes[0].wait(10) == ABSENT:
                return NotInstalled()
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")[-3000:]
        return ParallelDiTError(f"A rival failed. Its last output:\n{output}")


def start_rival(
    stack: contextlib.ExitStack, command: str, devices: Sequence[str], workload: Workload, path: Path
) -> Rival:
    """Start a `Rival` and run its first step. Raises `NotInstalled` if its library or ComfyUI is missing."""
    rival = stack.enter_context(contextlib.closing(Rival(command, devices, workload, path)))
    rival.step()
    return rival


def _loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True).get(system.loopback_interface())
    return counters.bytes_sent if counters else 0
