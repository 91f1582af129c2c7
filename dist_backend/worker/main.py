"""A worker's life: connect to the parent first, then load the heavy libraries, then serve."""

import faulthandler
import logging

from .. import system
from .channel import Channel
from .progress import Progress


def main(rank: int) -> None:
    system.die_with_parent()
    faulthandler.enable()
    logging.basicConfig(format="%(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger(__name__.rsplit(".", 2)[0]).setLevel(logging.INFO)
    progress = Progress()
    channel = Channel(*system.take_standard_streams(), progress)

    from .server import Server

    server = Server(rank, progress)
    while True:
        server.answer(channel, *channel.next_request())
