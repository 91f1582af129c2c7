"""A worker's start: connect to the parent first, then load the heavy libraries, then serve."""

import faulthandler
import gc
import logging
import sys
from typing import TYPE_CHECKING

from ..utils import system
from .channel import Channel
from .imports import hide_optional_libraries
from .progress import Progress

if TYPE_CHECKING:
    from .engines import OpenEngine


def main(rank: int, open_engine: "OpenEngine") -> None:
    system.die_with_parent()
    # The other threads' stacks would push the cause out of the last lines that the parent keeps.
    faulthandler.enable(all_threads=False)
    logging.basicConfig(format="%(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger(__name__.partition(".")[0]).setLevel(logging.INFO)
    progress = Progress()
    channel = Channel(*system.take_standard_streams(), progress)

    hide_optional_libraries()
    # The libraries make many objects that last for good. Searching them for garbage only slows the start.
    gc.disable()
    try:
        from .worker import Worker

        worker = Worker(rank, progress, channel, open_engine)
    except (ImportError, RuntimeError) as error:
        # diffusers wraps its import errors in RuntimeError.
        sys.exit(f"{error}\nInstall the pack's requirements: {sys.executable} -m pip install -r requirements.txt")
    gc.freeze()
    gc.enable()
    worker.serve()
