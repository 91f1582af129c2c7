"""The client's side: it starts workers, sends them requests, and never waits on them for ever."""

from ..protocol.messages import LoopForward
from ..weights.model_spec import ModelSpec
from .jobs import DenoiseLoop, Job
from .pool import Pool
from .remote import plan_for

__all__ = ["DenoiseLoop", "Job", "LoopForward", "ModelSpec", "Pool", "plan_for"]
