"""An import path of 0.1.0. The code is in `planning.config`."""

from .planning.config import ParallelConfig

__all__ = ["ParallelConfig"]
