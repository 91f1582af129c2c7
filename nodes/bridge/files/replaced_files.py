"""The loaders' fingerprints, which make ComfyUI run a loader again when its file is replaced."""

from collections.abc import Callable

from ....dist_backend.weights.files import file_stamp


class LoadedFiles:
    def __init__(self) -> None:
        self._stamps: dict[str, str | None] = {}
        self._replacements = 0

    def add(self, path: str) -> str:
        self._stamps[path] = _stamp(path)
        return path

    def fingerprint(self, name: str | None, find: Callable[[str], str | None]) -> str | None:
        """The named file's stamp. A name from a link is not passed, and then a change to any loaded file counts."""
        if isinstance(name, str):
            path = find(name)
            return path and file_stamp(path)
        stamps = {path: _stamp(path) for path in self._stamps}
        self._replacements += stamps != self._stamps
        self._stamps = stamps
        return f"{self._replacements} replaced"


def _stamp(path: str) -> str | None:
    try:
        return file_stamp(path)
    except OSError:
        return None


LOADED = LoadedFiles()
