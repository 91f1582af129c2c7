"""An import path of 0.1.0. The code is in `planning.approximations`."""

from .planning.approximations import Approximations as Shortcuts
from .planning.approximations import AttentionMethod as Method
from .planning.approximations import FastAttention, StepCache

__all__ = ["FastAttention", "Method", "Shortcuts", "StepCache"]
