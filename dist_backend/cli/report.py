"""`parallel-dit report`."""

from argparse import Namespace

from ...benchmarks.report import main
from ...benchmarks.report.children import ROOT
from ..errors import InputError


def run(arguments: Namespace) -> int:
    if not (ROOT / "tests").is_dir():
        raise InputError("report needs the repository's tests. Run it from a clone: python PATH_OF_THE_CLONE report")
    return main.run(arguments)
