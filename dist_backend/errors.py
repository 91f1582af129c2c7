"""The errors that users read. Each message names the cause and what to do about it."""

from collections.abc import Sequence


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
