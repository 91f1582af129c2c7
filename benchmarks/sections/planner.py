"""The planner's choices and predictions, against every split that it could have chosen."""

import contextlib
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...dist_backend.planning.cost import Split
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from .. import slow_link
from ..contenders import Ours, advice_for, plan_of
from ..figures import Figure, figure, timed
from ..turns import ratio, time_steps
from ..workloads import Workload

# For each round in which every split is timed, the leaders get this many more.
_FINAL_ROUNDS = 3


def measure_planner(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    available = ("cpu",) * 4 if devices[0] == "cpu" else devices[:4]
    if len(available) < 2:
        return {"job": str(workload), "figures": [], "absent": ["two devices"]}
    arguments = asdict(workload), available, rounds, str(workload.write_model(folder / "planner.safetensors"))
    cases, absent = compare(*arguments), []
    if devices[0] == "cpu" and slow_link.is_available():
        cases += [case | {"name": f"slow link, {case['name']}"} for case in slow_link.on_slow_link(compare, *arguments)]
    elif devices[0] == "cpu":
        absent.append(slow_link.NEEDS)
    figures: list[Figure] = []
    good_choices = good_predictions = 0
    for case in cases:
        chosen, best, seconds = case["chosen"], case["best"], case["seconds"]
        predicted, measured = case["predicted"][chosen], seconds[chosen]
        figures.append(timed(f"{case['name']}: chosen / best", case["final"][chosen], case["final"][best], 1.05))
        figures[-1]["detail"] += f"; {chosen}; {best}"
        good_choices += figures[-1]["value"] <= 1.05
        detail = f"{predicted:.3f} against {measured:.3f} s"
        figures.append(figure("    predicted / measured", predicted / measured, 1.15, detail, 0.85))
        good_predictions += abs(predicted / measured - 1) <= 0.15
    figures.append(figure(f"choices within 5% of the best, of {len(cases)}", good_choices, at_least=len(cases)))
    figures.append(figure("predictions within 15%", good_predictions, at_least=len(cases) * 7 // 8))
    figures.append(figure("different winners", len({case["best"] for case in cases}), at_least=3))
    return {"job": f"At most: {workload}", "figures": figures, "absent": absent, "cases": cases}


def compare(fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str) -> list[dict[str, Any]]:
    largest, path, cases = Workload(**fields), Path(file), list[dict[str, Any]]()
    devices = tuple(devices)
    sizes = [replace(largest, grid=(1, 8, 16)), largest]
    automatic = {count: Plan(devices[:count], count, automatic=True) for count in sorted({2, len(devices)})}
    with contextlib.ExitStack() as stack:
        # A split that leaves workers idle is timed on a pool of only those that it uses.
        pools = {count: stack.enter_context(Pool()) for count in range(1, len(devices) + 1)}

        def contender(split: Split, workload: Workload, batch: int) -> Ours:
            (ours := Ours(pools[split.workers], plan_of(split, devices), workload, path, batch)).step()
            return ours

        for workload, batch in itertools.product(sizes, (1, 2)):
            advice = {count: advice_for(pools[count], plan, workload, path, batch) for count, plan in automatic.items()}
            splits = [replace(each.split, first=0) for each in advice[len(devices)].options]
            contenders = {str(split): contender(split, workload, batch) for split in splits}
            times = time_steps(contenders, rounds, f"{workload.tokens} tokens x {batch}")[0]
            for count, advised in advice.items():
                predicted = {str(each.split): each.seconds for each in advised.options}
                seconds = {name: statistics.median(times[name]) * batch for name in predicted}
                name = f"{count} workers, {batch} x {workload.tokens:,} tokens"
                # Among many noisy times the least is too low, so the leaders are compared on rounds of their own.
                chosen, *others = predicted
                leaders = {each: contenders[each] for each in (chosen, *sorted(others, key=seconds.__getitem__)[:2])}
                final = time_steps(leaders, _FINAL_ROUNDS * rounds, name)[0]
                best = max(final, key={each: ratio(final[chosen], final[each]) for each in final}.__getitem__)
                seconds |= {each: statistics.median(times[each] + final[each]) * batch for each in final}
                cases.append({"name": name, "chosen": chosen, "best": best, "seconds": seconds, "predicted": predicted})
                cases[-1] |= {"final": final}
    return cases
