"""Timing contenders in turns, so that a change in the machine's speed affects them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

from tqdm import tqdm

from .contenders import Contender, Step


def turns(names: Iterable[str], rounds: int, title: str) -> Iterable[str]:
    """Every other round runs backwards, so that a drift in the machine's speed favours nobody."""
    order = list(names)
    return tqdm([name for index in range(rounds) for name in order[:: -1 if index % 2 else 1]], title, leave=False)


def time_steps(
    contenders: Mapping[str, Contender], rounds: int, title: str, prepare: Callable[[str], None] | None = None
) -> tuple[dict[str, list[float]], dict[str, Step]]:
    """Each contender's seconds a step in every round, and its last step. `prepare` runs, untimed, before each turn."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    last = {}
    for name in turns(contenders, rounds, title):
        if prepare:
            prepare(name)
        started = time.perf_counter()
        last[name] = contenders[name].step()
        seconds[name].append((time.perf_counter() - started) / last[name].count)
    return seconds, last


def ratio(numerators: list[float], denominators: list[float]) -> float:
    """The median of the ratios taken within each round."""
    return statistics.median(above / below for above, below in zip(numerators, denominators, strict=True))


def interval(numerators: list[float], denominators: list[float]) -> tuple[float, float] | None:
    """Two of the rounds' ratios that enclose the true median nine times in ten or more. It takes five rounds."""
    ratios = sorted(above / below for above, below in zip(numerators, denominators, strict=True))
    count, found, outside = len(ratios), None, 0.0
    for at in range(count // 2):
        # The chance that exactly `at` rounds fall below the median, or above it.
        outside += 2 * math.comb(count, at) / 2**count
        found = (ratios[at], ratios[-1 - at]) if outside <= 0.1 else found
    return found
