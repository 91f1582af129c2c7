"""The prompts that are running, and the nodes that their outputs follow from."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from comfy_execution.graph_utils import is_link
from server import PromptServer

Prompt = Mapping[str, Mapping[str, Any]]


def running_prompts() -> tuple[str, ...]:
    return tuple(item[1] for item in list(PromptServer.instance.prompt_queue.currently_running.values()))


def needed_nodes(prompt_ids: Collection[str]) -> Prompt:
    """By their ids, those that the outputs of these running prompts follow from."""
    found: dict[str, Mapping[str, Any]] = {}
    for _, prompt_id, prompt, _, outputs, *_ in list(PromptServer.instance.prompt_queue.currently_running.values()):
        found |= upstream(prompt, outputs if prompt_id in prompt_ids else ())
    return found


def upstream(prompt: Prompt, ids: Iterable[str]) -> Prompt:
    """These nodes, and all that they follow from."""
    found, waiting = dict[str, Mapping[str, Any]](), list(ids)
    while waiting:
        if (at := waiting.pop()) in prompt and at not in found:
            found[at] = prompt[at]
            waiting += [value[0] for value in prompt[at].get("inputs", {}).values() if is_link(value)]
    return found
