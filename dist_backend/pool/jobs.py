"""The work that a caller gives the pool: single forwards, or whole denoise loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..planning.approximations import Approximations
from ..protocol.messages import LoopForward


@dataclass(frozen=True)
class Job:
    """One forward of a model."""

    inputs: Mapping[str, Any]
    # Further inputs, which are likely to come again before `Pool.rest` and so are sent only once.
    constants: Mapping[str, Any] = field(default_factory=dict)
    # Until `Pool.rest`, forwards with the same name share PipeFusion's stale keys and what the `shortcuts` keep.
    # A forward with no name reuses nothing.
    conditioning: str | None = None
    step: int = 0
    shortcuts: Approximations | None = None

    @property
    def everything(self) -> dict[str, Any]:
        return {**self.inputs, **self.constants}


@dataclass(frozen=True)
class DenoiseLoop:
    """A whole sampling of a flow model. `worker/denoise_loop.py` says what `mix` is."""

    start: Tensor
    # For each time that the sampler asks the model: the noise level, and which of its steps that belongs to.
    sigmas: Sequence[float]
    steps: Sequence[int]
    mix: Sequence[Sequence[float]]
    calls: Sequence[LoopForward]
    # Called with (step, the denoised latent).
    on_step: Callable[[int, Tensor], None] = lambda step, denoised: None

    @property
    def everything(self) -> dict[str, Any]:
        return dict(self.calls[0].inputs)
