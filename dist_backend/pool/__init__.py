"""The parent's side: starting workers, asking them things, and never waiting for ever."""

from .attach import plan_for
from .jobs import Course, CourseCall, Job
from .model import ModelSpec
from .pool import Pool

__all__ = ["Course", "CourseCall", "Job", "ModelSpec", "Pool", "plan_for"]
