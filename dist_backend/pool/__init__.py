"""The parent's side: starting workers, asking them things, and never waiting for ever."""

from .model import ModelSpec
from .pool import Pool

__all__ = ["ModelSpec", "Pool"]
