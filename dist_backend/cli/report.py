"""`parallel-dit report`."""

from argparse import Namespace

from ...benchmarks.report import main


def run(arguments: Namespace) -> int:
    return main.run(arguments)
