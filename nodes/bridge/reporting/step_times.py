"""The time of a step on one device and on several, by model and size, for as long as ComfyUI runs."""

from collections.abc import Hashable
from typing import NamedTuple

from ...workflows.kinds import APPLY, CONFIG, STOCK
from ...workflows.sources import FILE_INPUTS
from ..prompt_graph import Prompt, upstream

# The key of a sampling's times on several devices. Those on one device are under its name, or under "stock".
PARALLEL = "parallel"
_MOST_KEYS = 256


class Comparison(NamedTuple):
    one_device: float | None
    parallel: float | None

    @property
    def speedup(self) -> float | None:
        return self.one_device / self.parallel if self.one_device and self.parallel else None


class StepTimes:
    def __init__(self) -> None:
        # Replaced and never changed, since the server's thread reads it.
        self._times: dict[Hashable, dict[str, float]] = {}

    def note(self, key: Hashable, place: str, seconds: float) -> None:
        others = [each for each in self._times.items() if each[0] != key][-_MOST_KEYS:]
        self._times = dict(others) | {key: self._times.get(key, {}) | {place: seconds}}

    def compare(self, key: Hashable) -> Comparison:
        """The fastest single device's latest time, and the latest time on several."""
        times = self._times.get(key, {})
        alone = (each for place, each in times.items() if place != PARALLEL)
        return Comparison(min(alone, default=None), times.get(PARALLEL))


def graph_key(prompt: Prompt, at: str) -> frozenset[str]:
    """The models' files and the kinds of node before a sampler. Converting a workflow does not change this."""
    found: set[str] = set()
    for node in upstream(prompt, [at]).values():
        kind, inputs = str(node.get("class_type")), node.get("inputs", {})
        files = {f"{inputs[name]} {inputs.get('weight_dtype', 'default')}" for name in FILE_INPUTS if name in inputs}
        found |= files or ({STOCK.get(kind, kind)} if kind not in (APPLY, CONFIG) else set())
    return frozenset(found)
