"""Plain-text tables."""

from collections.abc import Sequence


def print_table(*rows: Sequence[str]) -> None:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        print("  ".join(["", first.ljust(widths[0]), *cells]))


def megabytes(count: float | None) -> str:
    return "-" if count is None else f"{count / 1e6:,.0f} MB"
