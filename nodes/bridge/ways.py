"""Whether the last sampling ran on the workers or as stock, and if as stock, why and because of which node."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...dist_backend.planning.describe import RUN_CACHE
from .jobs import FAST_ATTENTION, STEP_CACHES

# As the status names them.
WORKERS, STOCK = "comfyui", "stock"


@dataclass(frozen=True)
class Way:
    engine: str
    reason: str | None = None
    node: str | None = None
    # On the workers: how often a typical block needs all the tokens on each worker, and for what.
    gathers_in_a_block: int | None = None
    gathered_for: Sequence[str] = ()
    replayed_blocks: int | None = None
    # Why each setting or node that has no effect has none.
    left_out: Mapping[str, str] = field(default_factory=dict)


class WayLog:
    def __init__(self) -> None:
        self.last: Way | None = None
        self.reports = 0
        self.begin_run()

    def begin_run(self) -> None:
        self._is_logged = False
        self._left_out: dict[str, str] = {}

    def report(self, way: Way) -> None:
        is_news = not self._is_logged or self.last is None or way.engine != self.last.engine
        self.last, self._is_logged, self.reports = way, True, self.reports + 1
        new = {name: reason for name, reason in way.left_out.items() if name not in self._left_out}
        self._left_out = self._left_out | new
        if is_news and way.engine == STOCK:
            logging.warning("Parallel DiT: the model runs as stock, on one device. %s", explain(way))
        for name, reason in new.items():
            # Nobody has asked for the run cache.
            level = logging.INFO if name == RUN_CACHE else logging.WARNING
            logging.log(level, "Parallel DiT: %s does not apply, or only in part, because %s.", name, reason)

    def describe(self) -> dict[str, Any] | None:
        return asdict(self.last) if self.last else None


WAYS = WayLog()


def as_stock(patcher: Any, reason: str, node: str | None) -> Way:
    nodes = {
        "ParallelDiTStepCache": STEP_CACHES in patcher.model_options.get("transformer_options", {}),
        "ParallelDiTFastAttention": FAST_ATTENTION in patcher.wrappers.get("sampler_sample", {}),
    }
    return Way(
        STOCK, reason, node, left_out={name: "the model runs as stock" for name, is_on in nodes.items() if is_on}
    )


def explain(way: Way) -> str:
    return f"The cause is {way.reason}." + f" It comes from {way.node}." * bool(way.node)


def running_node() -> str | None:
    """The node that ComfyUI is running now, by its title and its number."""
    context = get_executing_context()
    for item in list(PromptServer.instance.prompt_queue.currently_running.values()) if context else ():
        if node := item[2].get(context.node_id):
            return f"{title_of(node)} (node {context.node_id})"
    return None


def title_of(node: Mapping[str, Any]) -> str:
    meta = node.get("_meta")
    return str((isinstance(meta, dict) and meta.get("title")) or node.get("class_type") or "A node")[:100]


def _changes(patcher: Any) -> tuple[Any, ...]:
    """What a clone of a MODEL does inside the model's forward, by identity."""

    def listed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: listed(each) for key, each in value.items() if each is not None and listed(each) != {}}
        return list(map(listed, value)) if isinstance(value, list) else id(value)

    inside = {name: each for name, each in patcher.object_patches.items() if name.startswith("diffusion_model")}
    options, wrappers = patcher.model_options.get("transformer_options", {}), patcher.wrappers.get("diffusion_model")
    # These two never keep a model from the workers.
    options = {key: each for key, each in options.items() if key not in (STEP_CACHES, FAST_ATTENTION)}
    return tuple(map(listed, (options, inside, wrappers or {}, patcher.injections, patcher.weight_wrapper_patches)))


def patching_nodes(patcher: Any) -> str | None:
    """The nodes that have patched this MODEL's forward. Failing that, all since its loader, or the loader."""
    chain = [patcher]
    while getattr(chain[-1].parent, "made_by", None):
        chain.append(chain[-1].parent)
    found = [each.made_by for each in chain[:-1] if _changes(each) != _changes(each.parent)]
    found = found or [each.made_by for each in chain[:-1]] or [chain[-1].made_by]
    return " or ".join(dict.fromkeys(filter(None, reversed(found)))) or None
