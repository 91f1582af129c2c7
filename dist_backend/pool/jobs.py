"""What one sampling asks of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..planning.approximations import Approximations
from ..protocol.messages import LoopForward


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
    shortcuts: Approximations | None = None

    @property
    def everything(self) -> dict[str, Any]:
        return {**self.inputs, **self.constants}


@dataclass(frozen=True)
class DenoiseLoop:
    """A whole sampling of a flow model. `worker/course.py` says what `mix` is."""

    start: Tensor
    # For each time that the sampler asks the model: the noise level, and which of its steps that belongs to.
    sigmas: Sequence[float]
    steps: Sequence[int]
    mix: Sequence[Sequence[float]]
    calls: Sequence[LoopForward]
    # (step, the denoised latent)
    on_step: Callable[[int, Tensor], None] = lambda step, denoised: None

    @property
    def everything(self) -> dict[str, Any]:
        return dict(self.calls[0].inputs)
