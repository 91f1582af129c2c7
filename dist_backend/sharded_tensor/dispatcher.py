"""What all the sharded tensors of one process share, and the calls that a recording of a block takes as one step."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

# Runs one operation, given its tensors and then all its arguments.
Runner = Callable[[list[Tensor], tuple[Any, ...], dict[str, Any]], Any]
_Result = TypeVar("_Result")


class ShardingError(RuntimeError):
    """The code does something that would not give stock's result on sharded tensors."""


class Role(enum.Enum):
    """What a step of a block is."""

    OPERATION = enum.auto()
    # It gives the same tensors for the same arguments, and is cheap.
    LOOKUP = enum.auto()
    # A linear layer, whose result follows from its input alone.
    LAYER = enum.auto()
    # Attention on this worker's own tensors.
    KERNEL = enum.auto()
    # Other workers take part, so such steps keep their order.
    EXCHANGE = enum.auto()


class Recorder(Protocol):
    def step(self, role: Role, function: Callable[..., _Result], *args: Any) -> _Result: ...
    def refuse(self, reason: str, is_lasting: bool = True) -> None: ...


class Tape(Protocol):
    def operation(
        self, op: Any, tensors: list[Tensor], args: Any, kwargs: Any, written: list[int], results: Sequence[Tensor]
    ) -> None: ...


@dataclass
class Dispatcher:
    # Where the transports take their tensors.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # Told the operation's name and the whole tensor's bytes, at each gather.
    on_gather: Callable[[str, int], None] = lambda name, size: None
    # Told of a whole tensor that a sharded one had to be gathered for, to be written into it.
    on_write_to_whole: Callable[[Tensor], None] = lambda tensor: None
    # Operations that are run by other code than a rule, such as attention.
    handlers: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    # Each with its tag, which is 0 for an operation that is left out of the history.
    runners: dict[tuple[Any, ...], tuple[Runner, int]] = field(default_factory=dict)
    # A hash of the tags so far. Workers that differ in it have added up or exchanged unlike things.
    history: int = 0
    # Set while a block is being recorded.
    recorder: Recorder | None = None
    # Set between an attention's first layer and the attention, if its keys may have to be recomputed.
    tape: Tape | None = None


DISPATCHER = Dispatcher()


def one_step(role: Role, function: Callable[..., _Result], *args: Any) -> _Result:
    """Call `function`. A recording calls it again, so it may take tensors and modules only through `args`."""
    return function(*args) if DISPATCHER.recorder is None else DISPATCHER.recorder.step(role, function, *args)


def refuse_recording(reason: str) -> None:
    if DISPATCHER.recorder is not None:
        DISPATCHER.recorder.refuse(reason)
