"""Fetching the next block's weights while this one computes."""

from typing import Protocol

import torch


class Fetched(Protocol):
    @property
    def version(self) -> object:
        """Differs when a fetch would compute something else."""

    def request(self) -> None: ...
    def open(self) -> None: ...
    def close(self) -> None: ...


class Prefetcher:
    """On a GPU, the fetches have a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._requested: list[Fetched] = []
        self._versions: dict[Fetched, object] = {}

    def request(self, unit: Fetched) -> None:
        if unit in self._requested:
            return
        self._requested.append(unit)
        if self._side is None:
            unit.request()
            return
        # The memory that this fetch takes may be what the block just queued is still reading.
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            unit.request()
        if unit not in self._versions or self._versions[unit] != unit.version:
            # A library may have made a table on that stream, and kept it for the block that is about to compute.
            self._versions[unit] = unit.version
            self._wait()

    def open(self, unit: Fetched) -> None:
        self.request(unit)
        self._wait()
        unit.open()

    def close(self, unit: Fetched) -> None:
        self._requested.remove(unit)
        unit.close()

    def close_all(self, but: Fetched | None = None) -> None:
        """Finish the fetches that are under way, and let go of what they brought."""
        if unwanted := [each for each in self._requested if each is not but]:
            self._wait()
            for each in unwanted:
                self.close(each)

    def _wait(self) -> None:
        if self._side is not None:
            torch.cuda.current_stream().wait_stream(self._side)
