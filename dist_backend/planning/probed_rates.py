"""One set of rates for the planner, from what each worker's probes measured."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace

from .cost import ComputeRates, Rates
from .plan import Plan

_LINKS = ("link", "latency", "far_link", "far_latency")
# A CPU core's speed drifts by up to this factor with whatever else the machine is doing.
_DRIFT = 1.5


def combined(ranks: Sequence[Rates], plan: Plan, cores: int) -> Rates:
    """The slowest worker's rates and the slowest link's. `cores` are this machine's."""
    alone, together = ranks[0].alone, [each.together for each in ranks]
    slowest = _rate_by_rate(max, together)
    links = {name: min(getattr(each, name) for each in ranks) for name in _LINKS}
    rates = replace(ranks[0], together=slowest, speeds=[slowest.product / each.product for each in together], **links)
    if plan.devices[0] != "cpu":
        return rates
    if plan.machine_size > cores:
        # The workers take turns, which a short probe can miss.
        in_turns = alone.times(plan.machine_size / cores)
        return replace(rates, together=_rate_by_rate(max, [slowest, in_turns]), speeds=())
    products = [each.product for each in (alone, *together)]
    if max(products) < _DRIFT * min(products):
        # These are samples of one rate, and the worst would overstate it.
        mean = _rate_by_rate(statistics.fmean, [alone, *together])
        return replace(rates, alone=mean, together=mean, speeds=())
    return rates


def _rate_by_rate(combine: Callable[[Iterable[float]], float], samples: Sequence[ComputeRates]) -> ComputeRates:
    return ComputeRates(*map(combine, zip(*map(astuple, samples), strict=True)))
