"""How much of the link is hidden: two workers on the slow link, against the limit and against cache-dit."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from .. import slow_link
from ..contenders import Contender, Independent, NotInstalled, Ours, Step, start_rival
from ..figures import difference, figure, timed
from ..flux_workload import FLUX_WORKLOADS, FluxWorkload
from ..turns import ratio, time_steps
from ..workloads import WORKLOADS, Workload
from .speed import CACHE_DIT, LIMIT, ONE, RING, ULYSSES

LINK_WORKLOADS = {size: (WORKLOADS[size][0], FLUX_WORKLOADS[size]) for size in WORKLOADS}
# The least speed that each of our splits should have, relative to the limit and to cache-dit.
_TARGETS = {"Wan": {LIMIT: 0.92, CACHE_DIT: 1.25}, "Flux": {CACHE_DIT: 1.0}}


@dataclass(frozen=True)
class _Watched:
    """Notes the workers' mean share of each step spent waiting, for the link or for each other."""

    ours: Ours
    pool: Pool
    shares: list[float]

    def step(self) -> Step:
        step, workers = self.ours.step(), self.pool.status()["workers"]
        waiting, computing = (sum(each[name] for each in workers) for name in ("wait_seconds", "compute_seconds"))
        self.shares.append(waiting / (waiting + computing))
        return step


def measure_link(
    workloads: tuple[Workload, FluxWorkload], devices: tuple[str, ...], rounds: int, folder: Path
) -> dict[str, Any]:
    section: dict[str, Any] = {"job": "\n".join(map(str, workloads)), "figures": [], "absent": []}
    on_cpu = devices[0] == "cpu"
    if len(devices) < 2 or (on_cpu and not slow_link.is_available()):
        return section | {"absent": ["two devices, and on the CPU a network namespace for the slow link"]}
    for (name, targets), workload in zip(_TARGETS.items(), workloads, strict=True):
        # A step of Flux takes three times as long.
        count = rounds if name == "Wan" else (rounds + 1) // 2
        path = workload.write_model(folder / f"link-{name}.safetensors")
        arguments = name, asdict(workload), devices[:2], count, str(path)
        seconds, facts = slow_link.on_slow_link(compare, *arguments) if on_cpu else compare(*arguments)
        for split in (ULYSSES, RING):
            for other in (other for other in targets if other in seconds):
                title = f"{name}, {split}: speed / {other}"
                section["figures"].append(timed(title, seconds[other], seconds[split], at_least=targets[other]))
        section["figures"] += [figure(f"{name}, {fact}", value) for fact, value in facts.items()]
        if ONE in seconds:
            section["speed_ups"] = {other: ratio(seconds[ONE], times) for other, times in seconds.items()}
        section["absent"] = [] if CACHE_DIT in seconds else [CACHE_DIT]
    return section


def compare(
    name: str, fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str
) -> tuple[dict[str, list[float]], dict[str, float]]:
    workload, path, two = (FluxWorkload if name == "Flux" else Workload)(**fields), Path(file), tuple(devices)
    with contextlib.ExitStack() as stack:
        pool, waits = stack.enter_context(Pool()), dict[str, list[float]]()
        ours = {RING: Ours(pool, Plan(two, ring=2), workload, path), ULYSSES: Ours(pool, Plan(two, 2), workload, path)}
        contenders: dict[str, Contender] = dict(ours)
        ours[ULYSSES].step()
        with contextlib.suppress(NotInstalled):
            contenders[CACHE_DIT] = start_rival(stack, "rival cache-dit", two, workload, path)
        if LIMIT in _TARGETS[name]:
            singles = [Ours(stack.enter_context(Pool()), Plan((device,)), workload, path) for device in two]
            contenders = {ONE: singles[0], LIMIT: Independent(singles), **contenders}
            contenders[LIMIT].step()
        for split, each in ours.items():
            contenders[split] = _Watched(each, pool, waits.setdefault(split, []))
        seconds, last = time_steps(contenders, rounds, name)
    facts = {f"{split}: share of a step spent waiting": statistics.median(each) for split, each in waits.items()}
    apart = max(difference(step.output, last[ULYSSES].output) for step in last.values())
    return seconds, facts | {"largest difference between contenders, in millionths": apart * 1e6}
