"""What all the commands' flags have in common."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """A parser whose dashed flags may also be typed with underscores. It reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        dashed = [re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        return self.parse_args(dashed)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


class Default(int):
    """A flag's value when it was not given, so that one from a file can take its place."""


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 30 and least <= int(text) <= most):
            bounds = f"from {least} {'up' if most == math.inf else f'to {most}'}"
            raise argparse.ArgumentTypeError(f"{text!r:.40} is not a whole number {bounds}")
        return int(text)

    return read


def number(text: str) -> float:
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r:.40} is not a number")


def amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r:.40} is not a number from 0 up")


count = whole_number(1)
