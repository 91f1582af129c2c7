"""The lossy methods as data: the user's settings, and the instructions that they give one forward."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import InputError
from ..protocol.codec import Struct
from ..utils.limits import MAX_STEPS

STEP_CACHES = ("first_block", "attention_broadcast")


class AttentionMethod(enum.IntFlag):
    """What fast attention does at one layer and step. With none of the first three, the attention is exact."""

    # Reuse the last output.
    SHARE = enum.auto()
    # Attend to near keys only, and add the residual: what the window left out at the last full attention.
    WINDOW = enum.auto()
    # Give the negative prompt the prompt's result.
    CFG = enum.auto()
    KEEP_OUTPUT = enum.auto()
    KEEP_RESIDUAL = enum.auto()


class Approximations(Struct):
    # If the first block's effect has changed by less than this share, the other blocks repeat theirs.
    first_block: float | None = None
    # (n, m): self-attentions are computed at one forward in n, and other attentions at one in m.
    broadcast: Sequence[int] | None = None
    # Fast attention's window, and an `AttentionMethod` for each self-attention. With no methods, errors are measured.
    window: int | None = None
    methods: Sequence[int] | None = None
    # Which half of the batch has the prompt, if the other has the negative prompt.
    prompt_half: int | None = None


@dataclass(frozen=True)
class StepCache:
    """The inputs of the `ParallelDiTStepCache` node. See docs/reference.md."""

    threshold: float = 0.08
    method: str = "first_block"
    start_percent: float = 0.15
    end_percent: float = 0.9
    self_attention_every: int = 2
    cross_attention_every: int = 4

    def __post_init__(self) -> None:
        if self.method not in STEP_CACHES:
            raise InputError(f"method is {self.method!r}. Choose one of {', '.join(STEP_CACHES)}.")
        _require_threshold(self.threshold)
        if not 0 <= self.start_percent <= self.end_percent <= 1:
            raise InputError(
                f"start_percent is {self.start_percent} and end_percent is {self.end_percent}. "
                "Set both from 0 to 1, with the start first."
            )
        _require_counts(self, "self_attention_every", "cross_attention_every")

    def at(self, step: int, steps: int, others: Approximations | None = None) -> Approximations:
        acts, others = self.start_percent <= step / steps < self.end_percent, others or Approximations()
        if self.method == "first_block":
            return replace(others, first_block=self.threshold * acts)
        return replace(others, broadcast=(self.self_attention_every, self.cross_attention_every) if acts else (1, 1))


@dataclass(frozen=True)
class FastAttention:
    """The inputs of the `ParallelDiTFastAttention` node. See docs/reference.md."""

    n_calib: int = 8
    threshold: float = 0.5
    window_size: int = 64

    def __post_init__(self) -> None:
        _require_threshold(self.threshold)
        _require_counts(self, "n_calib", "window_size")


def _require_threshold(threshold: float) -> None:
    if not 0 <= threshold < math.inf:
        raise InputError(f"threshold is {threshold}. Set it to 0 for the exact result, or higher for a faster one.")


def _require_counts(settings: object, *names: str) -> None:
    for name in names:
        if type(value := getattr(settings, name)) is not int or not 1 <= value <= MAX_STEPS:
            raise InputError(f"{name} is {value!r}. Set it to a whole number from 1 to {MAX_STEPS}.")
