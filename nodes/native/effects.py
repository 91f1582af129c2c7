"""What a call in a worker does to the world. Every worker makes the call, and stock would have done each thing once."""

import contextlib
import functools
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import safetensors.torch
import torch

from .mirror.code import is_mirrored_globals
from .mirror.origins import is_own
from .mirror.unavailable import refuse

# A logger's name, a level and a message. For what was printed: "stdout" or "stderr", None and the text.
Line = tuple[str, int | None, str]
_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = {
    **dict.fromkeys(("open", "os.remove", "os.rename", "os.rmdir", "os.truncate", "sqlite3.connect"), "changes a file"),
    **dict.fromkeys(("os.system", "subprocess.Popen"), "starts a program"),
    **dict.fromkeys(("socket.connect", "socket.sendto"), "uses the network"),
}
# These write caches of their own, and start compilers.
_COMPILERS = (
    "importlib",
    "_frozen_importlib",
    "triton",
    "torch._inductor",
    "torch._dynamo",
    "torch.utils.cpp_extension",
)


class _Printed(io.TextIOBase):
    def __init__(self, name: str, lines: list[Line]) -> None:
        self._name, self._lines = name, lines

    def write(self, text: str) -> int:
        self._lines.append((self._name, None, text))
        return len(text)


class _Logged(logging.Handler):
    def __init__(self, lines: list[Line], usual: Sequence[logging.Handler]) -> None:
        super().__init__()
        self._lines, self._usual = lines, usual

    def emit(self, record: logging.LogRecord) -> None:
        if not is_own(record.name):
            return self._lines.append((record.name, record.levelno, self.format(record)))
        for handler in self._usual:
            handler.handle(record)


@contextlib.contextmanager
def held_output(level: int) -> Iterator[list[Line]]:
    """Hold back what is printed, and what is logged from that level up, for `show` in ComfyUI's process."""
    root, lines = logging.getLogger(), list[Line]()
    usual = root.handlers, root.level
    root.handlers = [_Logged(lines, root.handlers)]
    _set_level(root, level)
    out, errors = _Printed("stdout", lines), _Printed("stderr", lines)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):  # type: ignore[type-var]
            yield lines
    finally:
        root.handlers = usual[0]
        _set_level(root, usual[1])


def _set_level(logger: logging.Logger, level: int) -> None:
    """Setting it visits every logger, which takes a millisecond."""
    if logger.level != level:
        logger.setLevel(level)


def show(lines: Sequence[Line]) -> None:
    for name, level, text in lines:
        if level is None:
            print(text, end="", file=getattr(sys, name), flush=True)
        else:
            logging.getLogger(name).log(level, "%s", text)


@functools.cache
def refuse_outside_effects() -> None:
    """From now on, a pack's code that is about to write a file, or the like, is stopped, and runs as stock instead."""
    sys.addaudithook(_audit)
    # These two write without Python's `open`.
    torch._C.PyTorchFileWriter = _audited(torch._C.PyTorchFileWriter)  # type: ignore[misc,assignment]
    safetensors.torch.serialize_file = _audited(safetensors.torch.serialize_file)  # type: ignore[attr-defined]


def _audited(write: Callable[..., Any]) -> Callable[..., Any]:
    def audited(*args: Any, **kwargs: Any) -> Any:
        _audit("open", ("", "w", _WRITING))
        return write(*args, **kwargs)

    return audited


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (event == "open" and not arguments[2] & _WRITING):
        return
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if is_mirrored_globals(frame.f_globals):
            refuse(f"a patch that {_EVENTS[event]}, which every worker would do again")
        if (name := str(frame.f_globals.get("__name__"))) != __name__ and (is_own(name) or name.startswith(_COMPILERS)):
            return
