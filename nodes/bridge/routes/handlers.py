"""The routes on ComfyUI's own server. docs/reference.md describes them."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
from aiohttp import web
from aiohttp.typedefs import Handler
from server import PromptServer

from ....dist_backend.errors import InputError, ParallelDiTError
from ....dist_backend.planning.config_json import default_config, from_inputs
from ....dist_backend.planning.describe import remarks, roles, warnings
from ....dist_backend.planning.placement import require_stages
from ....dist_backend.pool.doctor import run_doctor, versions
from ....dist_backend.weights import estimate
from ....dist_backend.weights.files import read_header
from ..devices import plan_in_comfyui
from ..files.listing import find_diffusion_model
from ..remote import POOL, release_if_unused
from ..reporting.reports import REPORTS
from ..ways import WAYS
from . import help_pages

Json = dict[str, Any]
_MOST_MODELS = 16


def _described() -> Json:
    return POOL.status(REPORTS.speedup_of) | {"way": WAYS.describe(), "last_prompt": REPORTS.describe_last()}


def _release(body: Json) -> Json:
    POOL.release()
    return _described()


def _plan(body: Json) -> Json:
    """Describe a config's plan. A bad config is no HTTP error, because the editor asks while it is being typed."""
    try:
        models = body.pop("models", [])
        plan = plan_in_comfyui(from_inputs(body))
        for name in models[:_MOST_MODELS] if plan.stages > 1 and isinstance(models, list) else ():
            if blocks := _blocks_of(str(name)):
                require_stages(plan, blocks, str(name))
    except ParallelDiTError as error:
        return {"problem": str(error)}
    return {"problem": None, "workers": roles(plan), "remarks": remarks(plan), "warnings": warnings(plan)}


def _blocks_of(name: str) -> int:
    """By its header, or 0 if that does not tell. The loader reports what is wrong with a file."""
    try:
        header = read_header(folder_paths.get_full_path("checkpoints", name) or find_diffusion_model(name))
        return len(estimate.footprint_of(header, estimate.shape_of(header, 2)).blocks)
    except InputError:
        return 0


def _time(body: Json) -> Json:
    return {"prompt_id": REPORTS.time_one_device()}


def _doctor(body: Json) -> Json:
    if PromptServer.instance.prompt_queue.get_tasks_remaining():
        raise InputError("The doctor's measurements would disturb the run. Try again when the queue is empty.")
    # A cancel with nothing to cancel stays set until the next prompt.
    management.interrupt_current_processing(False)
    running = POOL.running_plan()
    try:
        return {"versions": versions(Path(folder_paths.__file__).parent)} | run_doctor(
            POOL, running or plan_in_comfyui(default_config())
        )
    except management.InterruptProcessingException:
        # Noticing a cancel clears it, and it may be meant for a prompt that has started since.
        if PromptServer.instance.prompt_queue.currently_running:
            management.interrupt_current_processing(True)
        raise InputError("The doctor was cancelled. Run it again.") from None
    finally:
        if not running and not PromptServer.instance.prompt_queue.get_tasks_remaining():
            POOL.release_if_unused()


def _convert(body: Json) -> Json:
    # Imported late because it loads diffusers, which ComfyUI's start should not wait for.
    from . import conversion

    workflow: Any = body.get("workflow")
    result = conversion.convert(workflow, str(body.get("to")), body.get("prompt") or {}, body.get("config"))
    # `asdict` would copy the workflow once more, slowly.
    return asdict(replace(result, workflow={})) | {"workflow": result.workflow}


async def _status(request: web.Request) -> web.Response:
    return web.json_response(_described())


class _SharedCall:
    """Requests that arrive during a call all get its answer. Otherwise each would hold one of the server's threads."""

    def __init__(self, action: Callable[[Json], Json]) -> None:
        self._action = action
        self._running: asyncio.Task[Json] | None = None

    async def __call__(self, body: Json) -> Json:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(asyncio.to_thread(self._action, body))
        return await asyncio.shield(self._running)


async def _answer(action: Callable[[Json], Awaitable[Json]], request: web.Request) -> web.Response:
    try:
        body = await request.json() if await request.read() else {}
    except LookupError:
        return web.json_response({"error": "The request's charset is unknown. Send it as UTF-8."}, status=400)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        return web.json_response({"error": "The request's body is not a JSON object. Send one, or none."}, status=400)
    try:
        return web.json_response(await action(body))
    except ParallelDiTError as error:
        return web.json_response({"error": str(error)}, status=400 if isinstance(error, InputError) else 500)


@web.middleware
async def _follow_free(request: web.Request, handler: Handler) -> web.StreamResponse:
    """End idle workers on "Free model and node cache". If their last model has gone, no finalizer is left to do so."""
    response = await handler(request)
    is_free = request.method == "POST" and request.path in ("/free", "/api/free")
    if is_free and (await request.json()).get("free_memory"):
        release_if_unused()
    return response


def register() -> None:
    PromptServer.instance.app.middlewares.append(_follow_free)
    routes = PromptServer.instance.routes
    help_pages.register(routes)
    routes.get("/parallel_dit/status")(_status)
    routes.post("/parallel_dit/doctor")(functools.partial(_answer, _SharedCall(_doctor)))
    for name, action in {"release": _release, "plan": _plan, "convert": _convert, "time": _time}.items():
        in_thread: Any = functools.partial(asyncio.to_thread, action)  # type: ignore[call-arg]
        routes.post(f"/parallel_dit/{name}")(functools.partial(_answer, in_thread))
