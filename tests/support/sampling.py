"""Choosing which cases a run takes."""

import os
import random
import subprocess
from pathlib import Path

# How many cases a run takes from each group of `rotating` tests.
CASES_A_RUN = {
    "models under Inductor": 1,
    "Inductor": 1,
    "commands": 1,
    "more processes": 2,
    "restarts": 5,
    "templates in the editor": 1,
    "formats saved": 3,
    "cases and splits": 12,
    "patches recorded": 8,
    "architectures under ring": 3,
    "architectures that swap the hidden state": 3,
    "architectures that repeat": 4,
    "VAEs": 18,
    "encoders on unequal cards": 1,
    "whole programs": 1,
    "architectures on three workers": 1,
}


def commit_seed():
    """`PARALLEL_DIT_TEST_SEED`, or else the commit's short hash. So each commit tries other combinations."""
    if seed := os.environ.get("PARALLEL_DIT_TEST_SEED"):
        return seed
    try:
        return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, text=True)[:8]
    except (OSError, subprocess.CalledProcessError):
        return "0"


def covering(combinations, seed):
    """The indices of a few of these dicts, among which every value of every parameter occurs."""
    values = [{(name, repr(value)) for name, value in each.items()} for each in combinations]
    order, missing, chosen = random.Random(seed).sample(range(len(values)), len(values)), set().union(*values), set()
    while missing:
        best = max(order, key=lambda at: len(values[at] & missing))
        chosen.add(best)
        missing -= values[best]
    return chosen


def rotating(cases, count, seed):
    """The indices of `count` of these cases."""
    return set(random.Random(seed).sample(range(len(cases)), min(count, len(cases))))
