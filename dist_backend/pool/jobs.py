"""What one sampling asks of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..shortcuts import Shortcuts


@dataclass(frozen=True)
class Job:
    """One forward."""

    inputs: Mapping[str, Any]
    # Inputs too: those likely to come again before `Pool.rest`, which are then not sent again.
    constants: Mapping[str, Any] = field(default_factory=dict)
    # Until `Pool.rest`, forwards with the same name share PipeFusion's stale keys and what the `shortcuts` keep.
    # One with none has nothing to reuse.
    conditioning: str | None = None
    step: int = 0
    shortcuts: Shortcuts | None = None

    @property
    def everything(self) -> dict[str, Any]:
        return {**self.inputs, **self.constants}


@dataclass(frozen=True)
class CourseCall:
    """A forward that a course makes at each step, on copies of the latent stacked in the batch."""

    # The first channels of its `x`, and its `timestep`, are replaced each time.
    inputs: Mapping[str, Any]
    timesteps: Tensor
    # Each copy's share in the guided velocity.
    weights: Sequence[float]


@dataclass(frozen=True)
class Course:
    """A whole sampling of a flow model. `worker/course.py` says what `mix` is."""

    start: Tensor
    # For each time that the sampler asks the model: the noise level, and which of its steps that belongs to.
    sigmas: Sequence[float]
    steps: Sequence[int]
    mix: Sequence[Sequence[float]]
    calls: Sequence[CourseCall]
    # (step, the denoised latent)
    on_step: Callable[[int, Tensor], None] = lambda step, denoised: None

    @property
    def everything(self) -> dict[str, Any]:
        return dict(self.calls[0].inputs)
