"""From a family's table of names to the rows of the file that fill each parameter.

The result is row slices, not tensors. A fused layer stays whole, as in the file, so its quantisation scales and
its LoRAs need no cutting.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from ..errors import UnsupportedError, name_some
from .formats import round_up
from .header import Header, short_name

T = TypeVar("T")

# Saved beside the weights by some of ComfyUI's own tools, and not part of the transformer.
_NOT_WEIGHTS = ("model_sampling.",)


class LeftOverError(UnsupportedError):
    def __init__(self, header: Header, names: list[str]) -> None:
        super().__init__(
            f"{short_name(header.path)} has weights that Parallel DiT has no place for: {name_some(names)}. "
            "This variant is not supported: use the stock loader."
        )
        self.names = names


@dataclass(frozen=True)
class Swapped:
    """A layer whose two halves of rows diffusers keeps in the other order."""

    target: str


# A module or parameter in the file -> its name in diffusers. Several names split a fused layer's rows in
# order. One `*` stands for a block's number. The longest entry that matches wins; with none, the name stays.
Target = str | tuple[str, ...] | Swapped
KeyMap = Mapping[str, Target]


@dataclass(frozen=True)
class Rows:
    source: str
    start: int
    stop: int


def under(source: str, target: str, table: KeyMap) -> dict[str, Target]:
    """`table` for the inside of a module that the file calls `source` and diffusers calls `target`."""
    nested: dict[str, Target] = {source: target}
    for name, inner in table.items():
        if isinstance(inner, Swapped):
            nested[f"{source}.{name}"] = Swapped(f"{target}.{inner.target}")
        elif isinstance(inner, str):
            nested[f"{source}.{name}"] = f"{target}.{inner}"
        else:
            nested[f"{source}.{name}"] = tuple(f"{target}.{part}" for part in inner)
    return nested


def under_each(modules: Mapping[str, str], table: KeyMap) -> dict[str, Target]:
    """`under` for several modules of one kind. `modules` maps the file's name for each to diffusers'."""
    return {name: to for source, target in modules.items() for name, to in under(source, target, table).items()}


def rename(name: str, table: KeyMap) -> tuple[str, ...]:
    """The parameters that the file's tensor `name` fills."""
    return _look_up(name, table)[0]


def in_file_layout(parameters: Mapping[str, T], table: KeyMap) -> dict[str, tuple[list[T | None], bool]]:
    """For each tensor of a file, diffusers' parameters that make it up, in order, and whether its halves swap."""
    backwards = {name: source for source, target in table.items() for name in _names(target)}
    layout = {}
    for name, value in parameters.items():
        (source,) = rename(name, backwards)
        targets, swapped = _look_up(source, table)
        if name in targets:
            layout[source] = [parameters.get(target) for target in targets], swapped
        else:
            # The file's layout has no such tensor. It keeps its name, so that `map_rows` reports it as left over.
            layout[name] = [value], False
    return layout


def renamed(parameters: Mapping[str, T], table: KeyMap) -> dict[str, T]:
    """diffusers' parameters under their names in a file, for a table that only renames."""
    layout = in_file_layout({name: name for name in parameters}, table)
    return {source: parameters[name] for source, (names, _) in layout.items() for name in names if name}


def _names(target: Target) -> tuple[str, ...]:
    return (target.target,) if isinstance(target, Swapped) else (target,) if isinstance(target, str) else target


def _look_up(name: str, table: KeyMap) -> tuple[tuple[str, ...], bool]:
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        head, rest = ".".join(parts[:length]), parts[length:]
        number = re.search(r"(?<=\.)\d+(?=\.|$)", head)
        starred = f"{head[: number.start()]}*{head[number.end() :]}" if number else head
        target = table.get(head) or table.get(starred)
        if target is not None:
            names = (".".join([each.replace("*", number[0] if number else ""), *rest]) for each in _names(target))
            return tuple(names), isinstance(target, Swapped)
    return (name,), False


def map_rows(
    header: Header, table: KeyMap, wanted: Mapping[str, tuple[int, ...]], unused: tuple[str, ...] = ()
) -> dict[str, tuple[Rows, ...]]:
    """For each parameter in `wanted` (name -> shape), the file's rows that make it up, in order.

    Refuses a file unless its weights and the parameters match one to one. Names with a prefix in `unused` are ignored.
    """
    rows: dict[str, tuple[Rows, ...]] = {}
    left_over = []
    for source, entry in header.entries.items():
        targets, swapped = _look_up(source, table)
        if source.startswith(unused) or any(target not in wanted or target in rows for target in targets):
            if not source.startswith(_NOT_WEIGHTS + unused):
                left_over.append(source)
            continue
        expected = (sum(wanted[target][0] for target in targets), *wanted[targets[0]][1:])
        if entry.shape != tuple(round_up(side, entry.padding) for side in expected):
            raise header.unsupported(
                f"has {source} of shape {list(entry.shape)}, where its other weights call for {list(expected)}. "
                "This variant is not supported: use the stock loader."
            )
        start = 0
        for target in targets:
            stop = start + wanted[target][0]
            middle = (start + stop) // 2
            spans = ((middle, stop), (start, middle)) if swapped else ((start, stop),)
            rows[target] = tuple(Rows(source, *span) for span in spans)
            start = stop
    if left_over:
        raise LeftOverError(header, left_over)
    if missing := [name for name in wanted if name not in rows]:
        raise header.error(f"has no weights for {name_some(missing)}. Use a complete file of a supported model.")
    return rows
