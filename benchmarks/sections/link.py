"""How much of the link is hidden: two workers on the slow link, against the limit and against other libraries."""

import contextlib
import socket
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...dist_backend.planning.cost import Split
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from .. import slow_link
from ..contenders import Contender, Independent, NotInstalled, Ours, Step, Watched, advice_for, plan_of, start_rival
from ..figures import Figure, difference, figure, timed
from ..flux_workload import FLUX_WORKLOADS, FluxWorkload
from ..turns import ratio, time_steps
from ..workloads import WORKLOADS, Workload
from .speed import CACHE_DIT, LIMIT, PLANNED, YUNCHANG

LINK_WORKLOADS = {size: (WORKLOADS[size][0], FLUX_WORKLOADS[size]) for size in WORKLOADS}
_BUSY_LIMIT = "the limit beside the same traffic"
_FEWEST_BYTES = Split(ulysses=2, exchange="hidden")


class _Case(NamedTuple):
    name: str
    is_flux: bool
    megabits: int
    # How many of the splits are timed, in the planner's order.
    splits: int
    has_rivals: bool
    # The least speed that the planner's choice should have, relative to the limit and to the faster rival.
    to_limit: float
    to_rivals: float | None = None


_CASES = (
    _Case("Wan", False, slow_link.MEGABITS, 5, True, 0.97, 1.25),
    _Case("Wan, half the rate", False, slow_link.MEGABITS // 2, 2, False, 0.96),
    _Case("Flux", True, slow_link.MEGABITS, 1, True, 0.97),
)


@dataclass(frozen=True)
class _BesideTraffic:
    """Steps that wait for nothing, while the cores also move `size` bytes over the link. GPUs would not."""

    contender: Contender
    size: int

    def step(self) -> Step:
        with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(2) as threads:
            with socket.create_connection(server.getsockname()) as sender, server.accept()[0] as receiver:
                threads.submit(sender.sendall, bytes(self.size))
                received = threads.submit(receiver.recv, self.size, socket.MSG_WAITALL)
                step = self.contender.step()
                received.result()
            return step


def measure_link(
    workloads: tuple[Workload, FluxWorkload], devices: tuple[str, ...], rounds: int, folder: Path
) -> dict[str, Any]:
    section: dict[str, Any] = {"job": "\n".join(map(str, workloads)), "figures": [], "absent": []}
    on_cpu = devices[0] == "cpu"
    if len(devices) < 2 or (on_cpu and not slow_link.is_available()):
        return section | {"absent": ["two devices, and on the CPU a network namespace for the slow link"]}
    paths = [each.write_model(folder / f"link-{at}.safetensors") for at, each in enumerate(workloads)]
    for number, case in enumerate(_CASES):
        # A step of Flux takes three times as long.
        count = min(rounds, max(5, rounds // 2)) if case.is_flux else rounds
        arguments = number, asdict(workloads[case.is_flux]), devices[:2], count, str(paths[case.is_flux])
        if on_cpu:
            found = slow_link.on_slow_link(compare, *arguments, megabits=case.megabits)
        elif case.megabits == slow_link.MEGABITS:
            found = compare(*arguments)
        else:
            continue
        section["figures"] += found.pop("figures")
        section = found | section | {"absent": section["absent"] or found["absent"]}
    return section


def compare(number: int, fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str) -> dict[str, Any]:
    case, path, two, absent = _CASES[number], Path(file), tuple(devices), []
    workload = (FluxWorkload if case.is_flux else Workload)(**fields)
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(Pool())
        options = advice_for(pool, Plan(two, 2, automatic=True), workload, path).options
        splits = [each.split for each in options if each.split.workers == 2][: case.splits]
        ours = {str(each): Watched(Ours(pool, plan_of(each, two), workload, path), pool) for each in splits}
        singles = [Ours(stack.enter_context(Pool()), Plan((device,)), workload, path) for device in two]
        contenders: dict[str, Contender] = {**dict(reversed(ours.items())), LIMIT: Independent(singles)}
        # A run's first call records its blocks.
        for each in 2 * list(contenders.values()):
            each.step()
        if two[0] == "cpu" and case.to_rivals:
            # The limit's turn is two steps, in each of which both workers would send.
            size = 4 * (ours[str(splits[0])].step().sent_bytes or 1)
            contenders[_BUSY_LIMIT] = _BesideTraffic(contenders[LIMIT], size)
        for name in (CACHE_DIT, YUNCHANG) if case.has_rivals else ():
            try:
                contenders[name] = start_rival(stack, f"rival {name}", two, workload, path)
            except NotInstalled:
                absent.append(name)
        seconds, last = time_steps(contenders, rounds, case.name)
    figures = _figures(case, seconds, ours, last)
    seconds[PLANNED] = seconds[str(splits[0])]
    return {"figures": figures, "absent": absent, "to_limit": {n: ratio(seconds[LIMIT], s) for n, s in seconds.items()}}


def _figures(
    case: _Case, seconds: dict[str, list[float]], ours: dict[str, Watched], last: dict[str, Step]
) -> list[Figure]:
    chosen, figures = next(iter(ours)), []
    for name in (*ours, *(each for each in seconds if each not in (*ours, LIMIT))):
        title, least = (f"{name}, {PLANNED}", case.to_limit) if name == chosen else (name, None)
        figures.append(timed(f"{case.name}, {title}: speed / limit", seconds[LIMIT], seconds[name], at_least=least))
        if name in ours:
            most = 39 if case.to_rivals and name == str(_FEWEST_BYTES) else None
            figures.append(figure("    MB sent by each worker", (last[name].sent_bytes or 0) / 1e6, most))
            figures.append(figure("    share of a step spent waiting", statistics.median(ours[name].shares)))
    if rivals := [name for name in (CACHE_DIT, YUNCHANG) if name in seconds]:
        best = min(rivals, key=lambda name: statistics.median(seconds[name]))
        title = f"{case.name}, {PLANNED}: speed / {best}'s, the faster rival"
        figures.append(timed(title, seconds[best], seconds[chosen], at_least=case.to_rivals))
    apart = max(difference(step.output, last[LIMIT].output) for step in last.values())
    return [*figures, figure(f"{case.name}, largest difference from one worker, in millionths", apart * 1e6, 100)]
