"""The module that replaces a pipeline's transformer, and sends its forwards to the workers."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..models.families.record import PER_STEP_INPUTS
from ..pool import Job, ModelSpec
from .kinds import Forward, Guidance, Kind


class Weightless(nn.Module):
    """A module with one empty parameter, through which diffusers reads and changes its device and dtype."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        device = "cpu" if like.device.type == "meta" else like.device
        self.anchor = nn.Parameter(torch.empty(0, dtype=like.dtype, device=device), requires_grad=False)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype


@dataclass
class Run:
    """One call of a pipeline."""

    guidance: Guidance
    # (the model, a forward with no approximations) -> its result
    compute: Callable[[ModelSpec, Job], Tensor]
    step: int = 0
    # The prompt's forward, and the tensor that the pipeline was given for it.
    waiting: list[tuple[Forward, Tensor]] = field(default_factory=list)


class RemoteTransformer(Weightless):
    def __init__(self, original: Any, kind: Kind, spec: ModelSpec) -> None:
        super().__init__(original)
        self.config, self.spec, self._kind = original.config, spec, kind
        self.run: Run | None = None

    @contextlib.contextmanager
    def cache_context(self, *names: Any, **facts: Any) -> Iterator[None]:
        """Does nothing. Pipelines call it for diffusers' own caches, which a model on the workers does not have."""
        yield

    def forward(self, hidden_states: Tensor, return_dict: bool = False, **arguments: Any) -> tuple[Tensor]:
        if (run := self.run) is None:
            raise InputError("This transformer is on the workers. Call the object that parallelise returned.")
        forward = self._kind.forward(self.config, hidden_states, **arguments)
        # The prompt waits for the negative prompt, so that CFG parallel has both. Read too soon, it would give NaN.
        run.waiting.append((forward, result := hidden_states.new_full(forward.shape, math.nan)))
        if run.guidance != Guidance.TWO_CALLS or len(run.waiting) == 2:
            forwards, targets = zip(*run.waiting, strict=True)
            outputs = run.compute(self.spec, _as_job(forwards, self.spec.key, run.step)).chunk(len(targets))
            for target, output in zip(targets, outputs, strict=True):
                target.copy_(forward.finish(output))
            run.waiting, run.step = [], run.step + 1
        return (result,)


def _as_job(forwards: tuple[Forward, ...], conditioning: str, step: int) -> Job:
    inputs = {}
    for name in (name for name, value in forwards[0].rows.items() if value is not None):
        rows: list[Any] = [each.rows[name] for each in forwards]
        if len({each.shape for each in rows}) > 1:
            raise InputError("The prompt's and the negative prompt's embeddings differ in shape. Pad them alike.")
        inputs[name] = torch.cat(rows)
    changing = {name: inputs.pop(name) for name in PER_STEP_INPUTS if name in inputs}
    return Job(changing, inputs | forwards[0].shared, conditioning, step)
