"""What a conversion is told, and what it tells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .forecast import Forecast
from .graph import Node
from .kinds import TITLES


@dataclass(frozen=True)
class Host:
    """What a running ComfyUI knows besides the saved workflow."""

    # (a loader's kind, its file) -> what its header says, or None if it is not installed. An `InputError` says why it
    # cannot be read.
    inspect: Callable[[str, str], Forecast | None] = lambda kind, name: None
    # The workflow in the API's format, which has the values that a subgraph's instance sets from outside.
    prompt: Mapping[str, Any] = field(default_factory=dict)
    # For each installed kind of node, its name in the editor and its outputs' types.
    titles: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def title(self, node: Node, kind: str | None = None) -> str:
        """What the editor shows on a node, or will once it is of that `kind`."""
        kind = kind or node.kind
        return str(node.title or self.titles.get(kind) or TITLES.get(kind, kind))


@dataclass(frozen=True)
class Remark:
    # The node's id in the API's format.
    node: str
    title: str
    file: str
    text: str = ""


@dataclass(frozen=True)
class ModelReport:
    node: str
    title: str
    parallel: bool
    reason: str | None
    file: str
    # False for a loader that is muted or bypassed.
    active: bool
    # What else the user should know of it.
    note: str = ""


@dataclass(frozen=True)
class Choice:
    node: str
    title: str


@dataclass
class Conversion:
    workflow: dict[str, Any]
    changed: list[Remark] = field(default_factory=list)
    kept: list[Remark] = field(default_factory=list)
    models: list[ModelReport] = field(default_factory=list)
    # The config nodes to choose between, if the conversion could not.
    configs: list[Choice] = field(default_factory=list)
