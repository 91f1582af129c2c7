"""What the planner needs to know of one set of workers. Each thing is measured once, when it is first wanted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..planning.cost import Rates
from ..planning.plan import Plan
from ..planning.probed_rates import combined
from ..planning.traffic import Links, TransferSpeeds
from ..protocol import messages as m
from ..utils import system
from ..utils.ram import available_ram


class Measurements:
    def __init__(self, ask: Callable[[Any, Plan], list[Any]]) -> None:
        self._ask = ask
        # By dtype and attention kernel.
        self._rates: dict[tuple[torch.dtype, str], Rates] = {}
        self._speeds: Sequence[TransferSpeeds] = ()

    def rates(self, dtype: torch.dtype, plan: Plan) -> Rates:
        if (key := (dtype, plan.kernel)) not in self._rates:
            ranks = self._ask(m.MeasureRates(dtype, plan.kernel, plan.machine_size), plan)
            self._rates[key] = combined(ranks, plan, system.usable_cores())
        return self._rates[key]

    def links(self, plan: Plan) -> Links:
        self._speeds = self._speeds or self._ask(m.MeasureTransfers(), plan)
        return Links(self._speeds, available_ram())
