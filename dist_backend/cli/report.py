"""`parallel-dit report`. It starts ComfyUI and the tests, so its work is done by the checkout's `benchmarks`."""

import importlib
from argparse import Namespace

from ..bench.contenders import IN_CHECKOUT
from ..errors import InputError


def run(arguments: Namespace) -> int:
    if not IN_CHECKOUT.is_dir():
        raise InputError("report needs the repository's tests. Run it from a clone: python PATH_OF_THE_CLONE report")
    return importlib.import_module("...benchmarks.report.main", __package__).run(arguments)
