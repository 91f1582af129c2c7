"""The errors that users read. Each message names the cause and what to do about it."""

from collections.abc import Sequence

_BY_MODULE = {
    **dict.fromkeys(("_thread", "threading"), "a thread or a thread's lock"),
    "_io": "an open file",
    "socket": "a network connection",
}


class ParallelDiTError(RuntimeError):
    """Base of every error that this package raises on purpose.

    The first paragraph of its message stands alone. A worker's traceback or last output may follow.
    """

    def __init_subclass__(cls) -> None:
        # ComfyUI puts an error's module before its message, and a pack's module is its whole path on the disk.
        cls.__module__ = "parallel_dit"


class InputError(ParallelDiTError):
    """A setting, file or input that cannot be used. The workers are unharmed."""


class UnsupportedError(InputError):
    """Input that stock ComfyUI accepts, and that the workers do not. `things` name the reasons."""

    def __init__(self, message: str, things: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.things = list(things) or [message.partition("\n")[0]]


class WorkerError(ParallelDiTError):
    """A worker raised, died or stalled."""


class StallError(WorkerError):
    """The workers stopped making progress and were ended."""


class OutOfMemoryError(WorkerError):
    """A worker ran out of memory."""

    def __init__(self, message: str, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank


def name_some(names: list[str], most: int = 4) -> str:
    """`a, b, c, d and 7 more`: enough to recognise a list by, short enough to read."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def name_size(count: float) -> str:
    """Bytes, in a unit that never makes them look like none."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB" if count >= 1e6 else "under 1 MB"


def name_object(value: object) -> str:
    """An object that cannot be sent to the workers, for someone who does not program."""
    kind = type(value)
    return _BY_MODULE.get(kind.__module__) or f"a Python object of the type {kind.__name__}"
