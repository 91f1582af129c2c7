"""Whether each family's forward agrees with the installed ComfyUI's: found once, in another process, and saved."""

import contextlib
import functools
import hashlib
import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import comfy.model_management as management

from ....dist_backend.planning.config import cache_folder
from ....dist_backend.pool.environment import worker_environment
from ....dist_backend.utils import system

# The `comfyui_digest` of each ComfyUI on which the tests compare every family: 0.33.0.
PROVEN = ("fa21f26ac2bb492a2afa1f71abb88d1b",)
TOLERANCE = 1e-4
_SECONDS = 300
_HERE = Path(__file__).resolve().parent
# This process's verdicts. One for a check that could not finish is kept only here, so that a restart tries again.
_VERDICTS: dict[str, str | None] = {}


def forward_disagreements(families: Sequence[str]) -> dict[str, str | None]:
    """For each family, a noun phrase for how its forward differs from ComfyUI's, or None if it does not."""
    if comfyui_digest(_comfyui()) in PROVEN:
        return dict.fromkeys(families)
    errors: dict[str, float | str | None] = {family: _read(family) for family in families if family not in _VERDICTS}
    if unchecked := [family for family, error in errors.items() if error is None]:
        logging.info("Parallel DiT: comparing %s with this ComfyUI's model, once.", ", ".join(unchecked))
        errors |= _compare(unchecked)
    for family, error in errors.items():
        if not isinstance(error, float):
            _VERDICTS[family] = f"a failed comparison of {family} with this ComfyUI's model ({error})"
            continue
        if family in unchecked:
            _write(family, error)
        differs = f"a version of {family} that this ComfyUI computes differently (by {error:.0e} in a check)"
        _VERDICTS[family] = None if error < TOLERANCE else differs
    return {family: _VERDICTS[family] for family in families}


@functools.cache
def comfyui_digest(checkout: Path) -> str:
    """Stands for the source of ComfyUI's models. Its version does not, since most commits leave that as it was."""
    return _digest(checkout, [*checkout.glob("comfy/*.py"), *checkout.glob("comfy/ldm/**/*.py")])


def _comfyui() -> Path:
    return Path(management.__file__).parents[1]


def _digest(root: Path, files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(root).as_posix() for file in files):
        # Git may have changed the line endings.
        digest.update(name.encode() + (root / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:32]


@functools.cache
def _folder() -> Path:
    """Where the results for this ComfyUI, these families and the libraries that they compute with are saved."""
    pack = _HERE.parents[2]
    ours = [*pack.glob("dist_backend/models/families/*.py"), *_HERE.glob("*.py")]
    parts = [comfyui_digest(_comfyui()), _digest(pack, ours)]
    for library in ("diffusers", "comfy-kitchen"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(metadata.version(library))
    return cache_folder() / "families" / hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _path(family: str) -> Path:
    return _folder() / (re.sub(r"\W", "_", family) + ".json")


def _read(family: str) -> float | None:
    """The saved error, or None if its file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return float(json.loads(_path(family).read_bytes())["error"])
    return None


def _write(family: str, error: float) -> None:
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        _path(family).write_text(json.dumps({"error": error}))
    except OSError as problem:
        logging.warning("Parallel DiT: the check of %s cannot be saved, and will run again: %s", family, problem)


def _compare(families: list[str]) -> dict[str, float | str]:
    """Each family's error, or why there is none. The other process can compute on the CPU, whatever this one uses."""
    try:
        with tempfile.TemporaryDirectory(prefix="parallel-dit-check-", ignore_cleanup_errors=True) as folder:
            _run([str(_HERE / "boot.py"), str(_comfyui()), folder, *families], Path(folder) / "log")
            return json.loads((Path(folder) / "errors.json").read_bytes())
    except OSError as error:
        return dict.fromkeys(families, str(error))


def _run(arguments: list[str], log: Path) -> None:
    command = [sys.executable, *(["-s"] if sys.flags.no_user_site else []), *arguments]
    environment, deadline = worker_environment(["cpu"], 0, True), time.monotonic() + _SECONDS
    with open(log, "wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            **system.own_process_group(),
        )
    try:
        while process.poll() is None:
            management.throw_exception_if_processing_interrupted()
            if time.monotonic() > deadline:
                raise TimeoutError(f"the check took more than {_SECONDS} seconds")
            time.sleep(0.05)
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        last = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(f"the check ended with status {process.returncode}: {last:.200}")
