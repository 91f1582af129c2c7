"""What the pool tells its users about itself.

The keys of the status are released, so each is spelled out here and none is taken from a field's name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..planning.describe import degrees, in_words
from ..planning.placement import Placement
from ..planning.plan import Plan
from ..protocol.codec import dtype_name
from ..protocol.messages import Hardware, Heartbeat, StepStats
from ..weights.header import short_name
from .executor import Executor
from .model_manager import LoadedModel
from .split_selector import Choice


@dataclass(frozen=True)
class Phase:
    # "starting", "loading", "measuring" or "compiling".
    kind: str
    text: str
    # From 0 to 1, where it is known.
    share: float | None = None


def phase_of(is_starting: bool, loading: str | None, heartbeats: Sequence[Heartbeat]) -> Phase | None:
    """`loading` is the name of the model that is being loaded, if one is."""
    if is_starting:
        last = min(heartbeats, key=lambda each: each.activity == "idle")
        detail = "" if last.activity in ("starting", "idle") else f": {last.activity}"
        return Phase("starting", f"Starting {len(heartbeats)} worker(s){detail}")
    if loading:
        shares = [each.share for each in heartbeats if each.share is not None]
        return Phase("loading", f"Loading {loading}", round(min(shares), 2) if shares else None)
    if any(each.activity.startswith("compiling") for each in heartbeats):
        return Phase("compiling", "Compiling the model's blocks. Later runs reuse the result.")
    if any(each.activity.startswith("measuring") for each in heartbeats):
        return Phase("measuring", "Measuring the workers and their links")
    return None


_PLAN_KEYS = (
    "devices ulysses ring cfg kernel patience fsdp offload data tensor stages patches stage_blocks warmup "
    "automatic by_speed in_8_bits is_traced compile exchange"
)
_STEP_KEYS = "compute_seconds wait_seconds sent_bytes peak_bytes activation_bytes compiled_graphs kernels"


def _pick(source: object, keys: str) -> dict[str, Any]:
    """These attributes of `source`, all None if it is None. A renamed field raises, and so cannot rename its key."""
    return {key: source and getattr(source, key) for key in keys.split()}


def describe_phase(phase: Phase | None) -> dict[str, Any] | None:
    return _pick(phase, "kind text share") if phase else None


def describe_plan(plan: Plan) -> dict[str, Any]:
    machines = plan.machines and _pick(plan.machines, "pool devices size here")
    return _pick(plan, _PLAN_KEYS) | {"machines": machines, "text": str(plan)}


def describe_split(choice: Choice, plan: Plan) -> dict[str, Any]:
    numbers = {"teams": choice.split.jobs} | _pick(choice.split, "rows ring ulysses exchange")
    words = {"text": degrees(plan, choice.split), "words": in_words(plan, choice.split)}
    return numbers | words | _pick(choice, "reason predicted_seconds") | {"speeds": list(choice.speeds) or None}


def describe_placement(placement: Placement) -> dict[str, Any]:
    ranks = range(len(placement.kept))
    return {
        "kind": placement.kind,
        "text": str(placement),
        "stage_blocks": list(placement.stage_blocks) or None,
        "offloaded": [1 - placement.kept[rank] if rank in placement.ranks else None for rank in ranks],
    }


def describe_model(model: LoadedModel) -> dict[str, Any]:
    # A model that has given up only some of its weights is described as it will be again.
    placement = model.placement or model.announced
    return {
        "name": short_name(model.spec.path),
        "dtype": dtype_name(model.compute_dtype),
        "family": model.name,
        "weight_bytes": model.weight_bytes,
        "fsdp": placement.shards if placement else None,
        "offloaded": placement.offloaded if placement else 1.0,
        "placement": placement and describe_placement(placement),
        "patched_weights": model.patched_weights,
    }


def describe_workers(
    executor: Executor, hardware: Sequence[Hardware], steps: Sequence[StepStats], held: Sequence[int]
) -> list[dict[str, Any]]:
    """`hardware` is empty until the workers have joined, and `steps` until they have made one."""
    return [
        {
            "rank": rank,
            "pid": worker.pid,
            "device": executor.devices[rank],
            "host": executor.hosts[rank] if executor.hosts else None,
            "place": executor.health[rank].last.activity,
            "weight_bytes": held[rank],
            **_pick(hardware[rank] if hardware else None, "name total_bytes"),
            **_pick(steps[rank] if steps else None, _STEP_KEYS),
        }
        for rank, worker in enumerate(executor.workers)
    ]
