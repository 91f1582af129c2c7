"""An import path of 0.1.0. The code is in `planning.cost`."""

from .planning.cost import Work

__all__ = ["Work"]
