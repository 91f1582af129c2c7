"""Running the report's parts in turn. One that fails, or runs out of time, does not stop the others."""

import collections
import contextlib
import re
import subprocess
import tempfile
import textwrap
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ...dist_backend.errors import InputError, ParallelDiTError
from ...dist_backend.planning.config import ParallelConfig
from ...dist_backend.planning.plan import make_plan
from ..checkout import find_comfyui
from ..comfyui.server import Server
from .children import ROOT, start_module
from .models import MODELS, TINY, Model
from .timing import Row, Timing, runs, time_shares

# The largest share of the whole time that each part may take. Every other part times a model.
_SHARES = {"doctor": 0.15, "tests": 0.3}
_MODEL_SHARE = 0.25
# Time set aside for starting this process, and for ending the others.
_SPARE_SECONDS = 25
_ERROR_LINES = 25


class Report:
    def __init__(self, file: IO[str], folder: Path, devices: tuple[str, ...], seconds: float, is_tiny: bool) -> None:
        self._file, self._folder, self._devices, self._is_tiny = file, folder, devices, is_tiny
        self._seconds, self._end, self._deadline = seconds, time.monotonic() + seconds, 0.0
        self._server: Server | None = None
        self.failed: list[str] = []

    def say(self, text: str = "") -> None:
        """Print to the terminal and the file, flushing both, so that the file is of use however the run ends."""
        for stream in (None, self._file):
            print(text, file=stream, flush=True)

    def run_part(self, name: str) -> None:
        self.say(f"\n== {name}")
        self._deadline = min(self._end, time.monotonic() + self._seconds * _SHARES.get(name, _MODEL_SHARE))
        with self._attempt(name):
            if name == "doctor":
                self._doctor()
            elif name == "tests":
                self._tests()
            else:
                self._model(name)

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    @contextlib.contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, subprocess.TimeoutExpired):
            self.failed.append(what)
            self.say(f"OUT OF TIME: {what}. Run it alone with --only, or raise --minutes.")
            self.close()
        except Exception as error:
            self.failed.append(what)
            lines = (str(error) if isinstance(error, ParallelDiTError) else repr(error)).strip().splitlines()
            lines[_ERROR_LINES // 2 : -_ERROR_LINES // 2] = ["..."] * (len(lines) > _ERROR_LINES)
            self.say(f"FAILED: {what}\n" + textwrap.indent("\n".join(lines), "    "))
            # A CUDA error spoils the process that met it.
            self.close()

    def _left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds

    def _output_of(self, module: str, *arguments: str) -> tuple[str, int | None]:
        """Run a module. Returns its output, and its exit code or None if it ran out of time."""
        with start_module(module, *arguments) as child:
            try:
                return child.communicate(timeout=self._left())[0], child.returncode
            except subprocess.TimeoutExpired:
                child.kill()
                return child.communicate()[0], None

    def _doctor(self) -> None:
        devices = "cpu" if self._devices[0] == "cpu" else ",".join(self._devices)
        output, code = self._output_of("comfyui_parallel_dit.dist_backend.cli.main", "doctor", "--devices", devices)
        self.say(output.rstrip())
        _require_success(code, "The doctor did not finish.")

    def _tests(self) -> None:
        if not (ROOT / "tests").is_dir():
            return self.say("Skipped: only a clone of the repository has the tests.")
        flags = ["tests/gpu", "-m", "essential", "-v", "--tb=line", "-rf", "-p", "no:cacheprovider", "--timeout=90"]
        output, code = self._output_of("pytest", *flags, *(["-k", "wan"] if self._is_tiny else ["--exhaustive"]))
        results = re.findall(r"^(tests\S+::.*) (PASSED|FAILED|ERROR|SKIPPED)\b", output, re.MULTILINE)
        if not results and code is not None:
            raise ParallelDiTError(f"No test ran. They need pytest, pytest-timeout and hypothesis.\n{output}")
        counts = collections.Counter(outcome.lower() for _, outcome in results)
        self.say(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for name in [name for name, outcome in results if outcome in ("FAILED", "ERROR")][:_ERROR_LINES]:
            self.say(f"  {name}")
        _require_success(code, "".join(output.partition("= FAILURES =")[1:]) or output)

    def _model(self, name: str) -> None:
        model = MODELS[name].tiny() if self._is_tiny else MODELS[name]
        with contextlib.ExitStack() as stack:
            if isinstance(model, Model):
                lora = f" with a LoRA of rank {model.lora_rank}" * bool(model.lora_rank)
                self.say(f"{model.format}{lora}, a latent of {list(model.latents[0])}")
                # Started early, so that its imports are over by the time that it is needed.
                child = stack.enter_context(start_module(f"{__package__}.share"))
            timing = Timing(self._running_server, model)
            for run, settings in runs(self._devices).items():
                with self._attempt(f"{name}, {run}"):
                    self._say_row(timing.run(run, *settings))
            if isinstance(model, Model):
                for row in time_shares(child, self._devices[0], timing, model.is_video, self._left()):
                    self._say_row(row)

    def _running_server(self) -> Server:
        self._left()
        if self._server is None:
            if (comfyui := find_comfyui()) is None:
                raise ParallelDiTError("There is no ComfyUI to compare with. Set COMFYUI_PATH to its folder.")
            on_cpu, first = self._devices[0] == "cpu", self._devices[0].removeprefix("cuda:")
            flags = ["--cpu", "--use-pytorch-cross-attention"] if on_cpu else []
            if not on_cpu and first != "0":
                raise ParallelDiTError(f"Stock runs on GPU 0. Make GPU {first} that one with CUDA_VISIBLE_DEVICES.")
            self._server = Server(comfyui, self._folder, flags, self._deadline)
        self._server.deadline = self._deadline
        return self._server

    def _say_row(self, row: Row) -> None:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f} of {row.against}"
        if row.ratio and row.at_most and not self._is_tiny:
            ratio += f" (at most {row.at_most}: {'met' if row.ratio <= row.at_most else 'MISSED'})"
        self.say(f"  {row.run:<23} {1000 * row.seconds:>9.1f} ms  {ratio:<18}  {row.detail}".rstrip())


def _require_success(code: int | None, problem: str) -> None:
    if code is None:
        raise TimeoutError
    if code:
        raise ParallelDiTError(problem)


def run(arguments: Namespace) -> int:
    parts = arguments.only or [*_SHARES, *(TINY if arguments.tiny else MODELS)]
    if unknown := [name for name in parts if name not in (*_SHARES, *MODELS)]:
        raise InputError(f"The report has no part {unknown[0]!r:.40}. Choose from {', '.join((*_SHARES, *MODELS))}.")
    devices = make_plan(ParallelConfig(arguments.devices)).devices
    if devices[0] == "cpu" and not arguments.tiny:
        raise InputError("The report is for GPUs, and torch sees none. Run the doctor, or try the command with --tiny.")
    started, seconds = time.monotonic(), 60 * arguments.minutes - _SPARE_SECONDS
    # Beside the report, because the system's folder for such files may be in RAM.
    with (
        arguments.output.open("w", encoding="utf-8") as file,
        tempfile.TemporaryDirectory(prefix="parallel-dit-", dir=arguments.output.resolve().parent) as folder,
        contextlib.closing(Report(file, Path(folder), devices, seconds, arguments.tiny)) as report,
    ):
        report.say("Parallel DiT report" + ": tiny models, whose figures mean nothing" * arguments.tiny)
        for name in parts:
            report.run_part(name)
        outcome = f"Failed or out of time: {'; '.join(report.failed)}." if report.failed else "Nothing failed."
        report.say(f"\n{outcome} It took {time.monotonic() - started:.0f} s.")
    print(f"Written to {arguments.output}")
    return int(bool(report.failed))
