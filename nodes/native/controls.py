"""A ControlNet's call that has been put off, to be made just before the model's own and in the same place."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

Run = Callable[[nn.Module, dict[str, Any]], Any]


class PendingControl(NamedTuple):
    network: nn.Module
    inputs: tuple[tuple[str, Any], ...]
    # The attributes by which stock scales the network's results.
    settings: tuple[tuple[str, Any], ...] = ()
    # The results of the ControlNets before it, or their own pending call.
    previous: Any = None


def with_controls(args: Sequence[Any], kwargs: dict[str, Any], run: Run) -> tuple[Sequence[Any], dict[str, Any]]:
    """A call's arguments, with the ControlNets' results."""
    return [_computed(each, run) for each in args], {name: _computed(each, run) for name, each in kwargs.items()}


def _computed(value: Any, run: Run) -> Any:
    if type(value) is not PendingControl:
        return value
    from comfy.controlnet import ControlBase

    previous, results = _computed(value.previous, run), run(value.network, dict(value.inputs))
    return ControlBase.control_merge(SimpleNamespace(**dict(value.settings)), results, previous, None)
