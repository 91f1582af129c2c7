"""Reading a prompt's models from the disk while its text encoder runs, so that the workers find them in RAM."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from ....dist_backend.errors import InputError
from ....dist_backend.utils.ram import available_ram
from ....dist_backend.weights.copies import files_of

_PIECE_BYTES = 16 * 2**20
# The rest is left for the encoder's own pages, which the system would otherwise drop to make room.
_SHARE_OF_RAM = 0.5


class ReadingAhead:
    def __init__(self) -> None:
        self._has_ended = threading.Event()
        # The last prompt's models, which the workers have or the system has cached.
        self._models: Sequence[tuple[str, int]] = ()

    def start(self, models: Sequence[tuple[str, int]]) -> None:
        """Takes each model's path and size."""
        new, self._models = [path for path, size in models if size and (path, size) not in self._models], models
        if new:
            threading.Thread(target=_read, args=(new, self._has_ended), name="parallel-dit-read", daemon=True).start()

    def end_prompt(self) -> None:
        self._has_ended.set()
        self._has_ended = threading.Event()


def _read(paths: Sequence[str], has_ended: threading.Event) -> None:
    left, piece = available_ram() * _SHARE_OF_RAM, bytearray(_PIECE_BYTES)
    # The loader reports what is wrong with a file.
    with suppress(OSError, InputError):
        for file in (each for path in paths for each in files_of(path)):
            with file.open("rb", buffering=0) as stream:
                while left > 0 and not has_ended.is_set() and (size := stream.readinto(piece)):
                    left -= size
