"""Running one of ComfyUI's model classes in parallel, beside stock."""

import functools

from .architectures import flow
from .cases import distance
from .workflow import STOCK

ULYSSES_2, ULYSSES_3, RING_2 = {"ulysses_degree": 2}, {"ulysses_degree": 3}, {"ulysses_degree": 1, "ring_degree": 2}


@functools.cache
def stock_result(server, name):
    return flow(server, name, STOCK).sample().run()


def way_of(server, name, config):
    """The distance from stock, and the status's way."""
    expected = stock_result(server, name)
    return distance(flow(server, name, config).sample().run(), expected), server.status()["way"]
