"""The routes on ComfyUI's own server."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler
from server import PromptServer

from .remote import POOL, release_if_unused


async def _status(request: web.Request) -> web.Response:
    return web.json_response(POOL.status())


async def _release(request: web.Request) -> web.Response:
    await asyncio.to_thread(POOL.release)
    return web.json_response(POOL.status())


@web.middleware
async def _follow_free(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Workers whose last model has already gone have no finalizer left to end them on "Free model and node cache"."""
    response = await handler(request)
    if (
        request.method == "POST"
        and request.path in ("/free", "/api/free")
        and (await request.json()).get("free_memory")
    ):
        release_if_unused()
    return response


def register() -> None:
    PromptServer.instance.app.middlewares.append(_follow_free)
    routes = PromptServer.instance.routes
    routes.get("/parallel_dit/status")(_status)
    routes.post("/parallel_dit/release")(_release)
