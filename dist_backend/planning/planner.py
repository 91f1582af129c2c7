"""Choosing how the workers share a request. Explicit degrees are kept, and only exact splits are chosen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..errors import name_size
from .config import EXCHANGES, FROM_HIDDEN_STATE
from .cost import ModelShape, Rates, Split, Work, seconds
from .placement import Placement
from .plan import Plan, divisors


@dataclass(frozen=True)
class Option:
    split: Split
    # The predicted time of a forward, for each sampling.
    seconds: float
    # On the fullest worker.
    activation_bytes: int = 0
    fits: bool = True


def allowed(plan: Plan, jobs: int, batch: int, everyone: bool, ulysses_only: bool = False) -> list[Split]:
    """The splits for some of `jobs` samplings of `batch` rows. With `everyone`, no worker may idle."""
    if plan.by_rows:
        every = allowed(replace(plan, by_rows=False, automatic=True), jobs, batch, False, ulysses_only)
        found = dict.fromkeys(replace(each, ring=1, ulysses=1) for each in every)
        most = max(each.workers for each in found)
        return [each for each in found if each.workers == most or (plan.automatic and not everyone)]
    batch = 1 if ulysses_only else batch
    given = max(each for each in divisors(plan.data) if each <= jobs)
    groups = plan.data // given * plan.cfg
    # Data groups take rows of any count, and CFG groups only pairs. The groups that get none join Ulysses.
    rows = max(each for each in divisors(groups if batch % plan.cfg == 0 else groups // plan.cfg) if each <= batch)
    if not plan.automatic:
        return [_within_machines(plan, Split(given, rows, plan.ring, groups // rows * plan.ulysses))]
    splits = []
    for used in range(plan.ulysses if everyone else 1, plan.ulysses + 1):
        free = used * groups // rows
        for side_by_side in (each for each in divisors(free) if given * each <= jobs):
            for more in (each for each in divisors(free // side_by_side) if rows * each <= batch):
                left = free // side_by_side // more
                for ring in divisors(left) if plan.ring == 1 and not ulysses_only else [1]:
                    splits.append(Split(given * side_by_side, rows * more, plan.ring * ring, left // ring))
    if ulysses_only and (inside := [split for split in splits if _within_machines(plan, split) == split]):
        return inside
    return list(dict.fromkeys(_within_machines(plan, split) for split in splits))


def with_exchanges(plan: Plan, splits: list[Split], shape: ModelShape, ulysses_only: bool = False) -> list[Split]:
    """Each split under every exchange that the plan leaves open and that suits it. The rest send q, k and v."""
    sharing = min((term.group for term in shape.terms if term.keys and term.keys[0] in shape.split), default=1)

    def suits(split: Split, exchange: str) -> bool:
        if split.ulysses == 1 or split.ring > 1 or ulysses_only or plan.rules_out(exchange):
            return False
        if exchange in FROM_HIDDEN_STATE:
            return split.ulysses == 2 and exchange in shape.swaps
        # Beyond this, all the keys are more to send and to hold than Ulysses' share of q, k, v and the result.
        return exchange == "qkv" or plan.exchange == exchange or split.ulysses <= 1 + sharing

    names = [plan.exchange] if plan.exchange != "auto" else list(EXCHANGES) if plan.automatic else []
    each = ([replace(split, exchange=name) for name in names if suits(split, name)] or [split] for split in splits)
    return [split for listed in each for split in listed]


def under(placement: Placement, plan: Plan, jobs: int, batch: int, shape: ModelShape, rates: Rates) -> list[Split]:
    """The splits that suit those weights, of which the ones with a single worker use the fastest."""
    if placement.alone is not None:
        return [Split(first=placement.alone)]
    splits = allowed(plan, jobs, batch, everyone=placement.shards * plan.tensor * plan.stages > 1)
    return on_the_fastest(plan, with_exchanges(plan, splits, shape), rates)


def on_the_fastest(plan: Plan, splits: list[Split], rates: Rates) -> list[Split]:
    speeds = list(rates.believed_speeds) or [1]
    return [replace(each, first=speeds.index(max(speeds))) if each.busy(plan) == 1 else each for each in splits]


def fitting(plan: Plan, splits: list[Split], needs: Callable[[Split], float], rooms: Sequence[float]) -> list[Split]:
    """Those whose activations fit in the ranks' `rooms`. If none does, those that need the least."""

    def fits(split: Split) -> bool:
        own, needed = [rooms[rank] for rank in split.ranks(plan)], needs(split)
        # Unlike rows, tokens can be shared out by room.
        is_by_token = plan.by_speed and split.jobs == split.rows == plan.tensor == plan.stages == 1
        return min(own) >= needed or (is_by_token and min(own) > 0 and sum(own) + len(own) >= needed * len(own))

    least = min(map(needs, splits))
    return list(filter(fits, splits)) or [each for each in splits if needs(each) == least]


def _within_machines(plan: Plan, split: Split) -> Split:
    """What Ulysses cannot take without crossing between machines goes to the ring."""
    if split.busy(plan) <= plan.machine_size:
        return split
    ulysses = math.gcd(split.ulysses, plan.machine_size // plan.tensor)
    return replace(split, ring=split.ring * split.ulysses // ulysses, ulysses=ulysses)


def activation_bytes(plan: Plan, split: Split, work: Work, shape: ModelShape, token_bytes: int) -> int:
    stale = 0.0
    if plan.has_stale_keys:
        kept = (term for term in shape.terms if term.keys and term.keys[0] in shape.split)
        values = sum(2 * term.count * term.inner * shape.tokens(work, split, term.keys) for term in kept)
        stale = values * shape.itemsize / (plan.stages * plan.tensor)
    return math.ceil(shape.tokens(work, split) * token_bytes + stale)


def ranked(plan: Plan, splits: list[Split], work: Work, shape: ModelShape, rates: Rates) -> list[Option]:
    """The options, best first, with whole weights and memory enough."""
    options = [Option(split, seconds(plan, split, work, shape, rates) / split.jobs) for split in splits]
    return sorted(options, key=lambda option: option.seconds)


def explain(options: list[Option]) -> str:
    best, *others = options
    choice = f"{best.split}, predicted at {best.seconds:.3g} s a call"
    if faster := [each for each in others if each.seconds < best.seconds]:
        size = name_size(faster[0].activation_bytes)
        return f"{choice}: {faster[0].split} would be faster, but lacks room for its {size} of activations"
    rivals = [each for each in others if each is others[0] or each.split.workers == 1]
    slower = (f"{each.split} would take {each.seconds / best.seconds:.2f} times as long" for each in rivals)
    return f"{choice}: {', and '.join(slower) or 'the settings leave no other way'}"
