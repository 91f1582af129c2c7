"""An import path of 0.1.0. The code is in `planning.plan`."""

from .planning.plan import Machines, Plan, make_plan

__all__ = ["Machines", "Plan", "make_plan"]
