"""The client's side: it starts workers, sends them requests, and never waits on them for ever."""

from ..weights.model_spec import ModelSpec
from .pool import Pool
from .remote import plan_for

__all__ = ["ModelSpec", "Pool", "plan_for"]
