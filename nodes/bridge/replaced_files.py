"""Running a loader again when its file is replaced, where a link supplies the name and ComfyUI does not pass it."""

import contextlib

from ...dist_backend.weights.files import file_stamp


class LoadedFiles:
    def __init__(self) -> None:
        self._stamps: dict[str, str | None] = {}
        self._replacements = 0

    def add(self, path: str) -> str:
        self._stamps[path] = _stamp(path)
        return path

    def fingerprint(self) -> str:
        """Changes when any of the files has."""
        stamps = {path: _stamp(path) for path in self._stamps}
        self._replacements += stamps != self._stamps
        self._stamps = stamps
        return f"{self._replacements} replaced"


def _stamp(path: str) -> str | None:
    with contextlib.suppress(OSError):
        return file_stamp(path)
    return None


LOADED = LoadedFiles()
