"""A prompt that samples a few steps of another one on one device, only to time them."""

import time
import uuid
from collections.abc import Collection
from typing import Any

from server import PromptServer

from ...workflows.convert import restore
from ...workflows.kinds import APPLY, CONFIG, STOCK
from ..prompt_graph import Prompt, upstream

# An input that its sampler does not have. It keeps ComfyUI's cache from giving the unfinished latent to a real prompt.
_MARK = "parallel_dit_timing"
_STEPS = 5


def queue_timing(prompt: Prompt, extra_data: dict[str, Any], samplers: Collection[str], device: str) -> str:
    """Returns its id. It runs only the `samplers` and what they follow from, so it saves nothing."""
    own = str(uuid.uuid4())
    nodes = {at: {name: each for name, each in node.items() if name != "is_changed"} for at, node in prompt.items()}
    nodes = restore(nodes).workflow
    # For those of our nodes that the workflow cannot do without.
    nodes[own] = {"class_type": CONFIG, "inputs": {"devices": device, "ulysses_degree": 1}}
    for at, node in nodes.items():
        if node["class_type"] in (*STOCK, APPLY):
            node["inputs"]["config"] = [own, 0]
        if at in samplers:
            node["inputs"][_MARK] = own
    server = PromptServer.instance
    extra_data = extra_data | {"create_time": int(time.time() * 1000)}
    server.prompt_queue.put((server.number, own, nodes, extra_data, list(samplers), {}))
    server.number += 1
    return own


def sigmas_to_time(prompt: Prompt, at: str, sigmas: Any) -> Any:
    """All of them under a step cache, whose steps differ in time."""
    if _MARK not in prompt.get(at, {}).get("inputs", {}):
        return sigmas
    kinds = (str(node.get("class_type")) for node in upstream(prompt, [at]).values())
    return sigmas if any("cache" in each.lower() for each in kinds) else sigmas[: _STEPS + 1]
