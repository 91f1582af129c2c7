"""Handing tiles to the workers a few at a time, and their results to stock's blending one by one."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

# Tiles in one request, for each worker: enough to even out their sizes.
_TILES_AT_ONCE = 4


def in_waves(
    tiles: list[Tensor], workers: int, run: Callable[[list[Tensor]], list[Tensor]]
) -> Generator[Tensor, None, None]:
    """Yield each tile's result. The workers compute the next wave while the caller blends this one. Empties `tiles`."""

    def next_wave() -> list[Tensor]:
        # A last wave of few tiles would leave workers idle, so it joins the one before.
        count = len(tiles) if len(tiles) < (_TILES_AT_ONCE + 2) * workers else _TILES_AT_ONCE * workers
        return run([tiles.pop(0) for _ in range(count)])

    results = next_wave()
    with ThreadPoolExecutor(1) as thread:
        while results:
            following = thread.submit(next_wave) if tiles else None
            while results:
                yield results.pop(0)
            results = following.result() if following else []
