"""A worker's folder of compiled code. Inductor loads what it finds there unchecked, so it is checked here first."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from ..planning.config import CACHE_VARIABLE, cache_folder

log = logging.getLogger(__name__)

_VERSION = 1
# One model's kernels take some tens of megabytes.
_LEAST_FREE_BYTES = 100 * 2**20


def _warn(error: OSError) -> None:
    log.warning(
        "Compiled code is not saved in the cache folder (%s). Free space there, or set %s to another folder.",
        error,
        CACHE_VARIABLE,
    )


class CompileCache:
    def __init__(self, rank: int) -> None:
        """Takes the first folder that no other worker has, for as long as this process lives.

        If none can be opened, Inductor uses the system's temporary folder.
        """
        self._is_open = False
        try:
            self._open(cache_folder() / "compiled", rank)
        except OSError as error:
            _warn(error)

    def seal(self) -> None:
        try:
            if self._is_open:
                self._manifest.write_bytes(self._contents())
        except OSError as error:
            _warn(error)

    def _open(self, root: Path, rank: int) -> None:
        root.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(root).free) < _LEAST_FREE_BYTES:
            raise OSError(f"{root} has only {free / 2**20:.0f} MB free")
        for number in itertools.count(rank):
            self._lock = FileLock(root / f"{number}.lock")
            with contextlib.suppress(Timeout):
                self._lock.acquire(timeout=0)
                break
        self._folder, self._manifest = root / str(number), root / f"{number}.json"
        if self._folder.exists() and not (self._manifest.is_file() and self._manifest.read_bytes() == self._contents()):
            log.warning(
                "The compile cache %s is damaged, unfinished or from another torch. Rebuilding it.", self._folder
            )
            shutil.rmtree(self._folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"], self._is_open = str(self._folder), True

    def _contents(self) -> bytes:
        files = [path for path in sorted(self._folder.rglob("*")) if path.is_file() and path.suffix != ".lock"]
        sums = {str(path.relative_to(self._folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        return json.dumps({"version": _VERSION, "torch": torch.__version__, "files": sums}).encode()
