"""The things that are timed. Each takes one step when asked."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import psutil
import torch

from .. import system
from ..errors import ParallelDiTError
from ..plan import Plan
from ..pool import ModelSpec, Pool
from ..pool.environment import worker_environment
from ..protocol import messages
from ..protocol.frames import write_frame
from ..weights.patches import Patches
from .flux_job import FluxJob
from .job import Job
from .rival import ABSENT, Setup

# The scripts that import ComfyUI, which the backend never does. A wheel has none.
IN_CHECKOUT = Path(__file__).resolve().parents[2] / "benchmarks"


@dataclass(frozen=True)
class Step:
    output: torch.Tensor
    # The most of any one worker. Unknown for a rival on GPUs.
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


class Ours:
    """Timed from the parent, so sending the latent and fetching the result are included."""

    def __init__(
        self, pool: Pool, plan: Plan, job: Job, path: Path, batch: int = 1, patches: Patches | None = None
    ) -> None:
        self._pool, self._plan, self._model = pool, plan, ModelSpec.of(path, job.torch_dtype, fast=True)
        self._inputs, self._patches = [torch.cat([each] * batch) for each in job.inputs()], patches

    def load(self) -> None:
        self._pool.load(self._model, self._plan, self._patches)

    def forward(self) -> torch.Tensor:
        latent, timestep, text = self._inputs
        inputs = {"x": latent, "timestep": timestep}
        return self._pool.call(self._model, self._plan, inputs, {"context": text}, patches=self._patches)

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


class Rival:
    def __init__(self, command: Sequence[str], devices: Sequence[str], job: Job, path: Path) -> None:
        self._devices = devices
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._processes = []
        for rank, device in enumerate(devices):
            setup = Setup(job, str(path), device, rank, len(devices), f"{path}.rendezvous", isinstance(job, FluxJob))
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, *command, json.dumps(asdict(setup))],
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
                write_frame(process.stdin, messages.pack_message(1, messages.Rest()))
            answers = [messages.read_message(process.stdout)[1] for process in self._processes if process.stdout]
        except (EOFError, BrokenPipeError):
            raise self._failure() from None
        done = [answer for answer in answers if isinstance(answer, messages.Done)]
        sent = None
        if len(done) == 1:
            sent = 0
        elif self._devices[0] == "cpu":
            sent = (_loopback_bytes() - before) // len(done)
        peak, activations = (max(answer.report[name] for answer in done) for name in ("peak_bytes", "activation_bytes"))
        return Step(done[0].value, sent, peak, activation_bytes=activations)

    def _failure(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._processes[0].wait(10) == ABSENT:
                return NotInstalled()
        self._log.seek(0)
        return ParallelDiTError(
            f"A rival failed. Its last output:\n{self._log.read().decode(errors='replace')[-3000:]}"
        )


def start_script(stack: contextlib.ExitStack, script: str, devices: Sequence[str], job: Job, path: Path) -> Rival:
    """One of the checkout's scripts, with its arguments, after a first step."""
    name, *flags = script.split()
    if not (IN_CHECKOUT / name).exists():
        raise NotInstalled
    rival = stack.enter_context(contextlib.closing(Rival([str(IN_CHECKOUT / name), *flags], devices, job, path)))
    rival.step()
    return rival


def _loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True).get(system.loopback_interface())
    return counters.bytes_sent if counters else 0
