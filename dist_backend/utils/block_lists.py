"""Which of a model's lists of blocks do its main work."""

from collections.abc import Mapping

# A list with less than this share of the largest list's matrices is a refiner, an adapter or the like.
_MINOR_LIST = 1 / 5


def main_by_size(sizes: Mapping[str, int]) -> set[str]:
    """`sizes` has the number of values in each list's matrices."""
    return {name for name, size in sizes.items() if size >= _MINOR_LIST * max(sizes.values())}
