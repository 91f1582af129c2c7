"""A worker's folder of compiled code. Inductor loads what it finds there unchecked, so it is checked here first."""

import hashlib
import itertools
import json
import logging
import os
import shutil

import torch
from filelock import FileLock, Timeout

from ..config import CACHE_VARIABLE, cache_folder
from ..errors import InputError

log = logging.getLogger(__name__)

_VERSION = 1


class CompileCache:
    def __init__(self, rank: int) -> None:
        """Takes the first folder that no other worker has, for as long as this process lives."""
        root = cache_folder() / "compiled"
        try:
            root.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(rank):
                self._lock = FileLock(root / f"{number}.lock")
                try:
                    self._lock.acquire(timeout=0)
                except Timeout:
                    continue
                break
        except OSError as error:
            raise InputError(
                f"Compiled code cannot be saved: {error}. Set {CACHE_VARIABLE} to another folder."
            ) from None
        self._folder, self._manifest = root / str(number), root / f"{number}.json"
        if self._folder.exists() and not (self._manifest.is_file() and self._manifest.read_bytes() == self._contents()):
            log.warning(
                "The compile cache %s is damaged, unfinished or from another torch. Rebuilding it.", self._folder
            )
            shutil.rmtree(self._folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._folder)

    def seal(self) -> None:
        self._manifest.write_bytes(self._contents())

    def _contents(self) -> bytes:
        files = [path for path in sorted(self._folder.rglob("*")) if path.is_file() and path.suffix != ".lock"]
        sums = {str(path.relative_to(self._folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        return json.dumps({"version": _VERSION, "torch": torch.__version__, "files": sums}).encode()
