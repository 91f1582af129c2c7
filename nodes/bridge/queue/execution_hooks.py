"""Where ComfyUI's executor passes through this pack: each prompt, each node that it runs, and each sampling."""

import functools
from collections.abc import Callable
from typing import Any

import comfy.samplers
import execution

from ....dist_backend.protocol.messages import OpenEngine
from ...native.host import own_settings
from ...workflows.forecast import is_pickled
from ..devices import plans_of_models
from ..files.reading_ahead import ReadingAhead
from ..prompt_files import PromptFiles
from ..prompt_graph import running_prompts
from ..remote import POOL, release_if_none_is_open
from ..reporting.reports import REPORTS
from .idle_exit import IdleExit


def take_over_execution() -> None:
    hooks = _Hooks()
    execution.PromptExecutor.execute = hooks.around_prompt(execution.PromptExecutor.execute)
    execution.get_output_data = hooks.around_node(execution.get_output_data)
    comfy.samplers.CFGGuider.outer_sample = REPORTS.around_sampling(comfy.samplers.CFGGuider.outer_sample)


class _Hooks:
    def __init__(self) -> None:
        self._executor: Any = None
        # A `LookAhead`, once a node has been given one of our models.
        self._look_ahead: Any = None
        self._has_started_workers = False
        # What is left to do in this prompt: as its first text encoder loads, and as the first one runs.
        self._may_start = self._may_read = False
        self._reading, self._idle_exit = ReadingAhead(), IdleExit()

    def around_prompt(self, execute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(execute)
        def execute_prompt(executor: Any, prompt: Any, prompt_id: str, *args: Any, **kwargs: Any) -> Any:
            self._executor, self._has_started_workers = executor, False
            self._may_start = self._may_read = True
            extra_data = args[0] if args else kwargs.get("extra_data", {})
            try:
                with self._idle_exit.prompt(), REPORTS.prompt(executor, prompt, prompt_id, extra_data):
                    return execute(executor, prompt, prompt_id, *args, **kwargs)
            finally:
                self._reading.end_prompt()
                if self._look_ahead:
                    self._look_ahead.end_prompt()
                if self._has_started_workers:
                    release_if_none_is_open()

        return execute_prompt

    def around_node(self, run_node: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_node)
        async def get_output_data(prompt_id: str, at: str, node: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self._may_start and ("clip" in inputs or "CLIP" in getattr(node, "RETURN_TYPES", ())):
                self._may_start, self._has_started_workers = False, _start_workers()
            if self._may_read and "clip" in inputs:
                self._may_read = False
                self._reading.start(PromptFiles.read().models)
            if not self._look_ahead and _is_parallel(inputs.get("model")):
                from .look_ahead import LookAhead

                self._look_ahead = LookAhead(run_node)
            run = functools.partial(run_node, prompt_id, at, node, inputs, *args, **kwargs)
            with REPORTS.node(at):
                if self._look_ahead and self._executor:
                    return await self._look_ahead.outputs(self._executor.caches.outputs, prompt_id, at, inputs, run)
                return await run()

        return get_output_data


def _is_parallel(models: Any) -> bool:
    return type(models) is list and any(hasattr(each, "router") for each in models)


def _start_workers() -> bool:
    """They start, and import ComfyUI, while the text encoder loads and runs. Returns whether they do."""
    if POOL.running_plan() or not (plans := plans_of_models(running_prompts())) or plans[0].machines:
        return False
    if all(is_pickled(path) for path, _ in PromptFiles.read().models):
        return False
    POOL.start_ahead(plans[0], OpenEngine("", "comfyui mirror", None, own_settings()))
    return True
