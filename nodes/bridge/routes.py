"""The routes on ComfyUI's own server."""

import asyncio

from aiohttp import web
from server import PromptServer

from .remote import POOL


async def _status(request: web.Request) -> web.Response:
    return web.json_response(POOL.status())


async def _release(request: web.Request) -> web.Response:
    await asyncio.to_thread(POOL.release)
    return web.json_response(POOL.status())


def register() -> None:
    routes = PromptServer.instance.routes
    routes.get("/parallel_dit/status")(_status)
    routes.post("/parallel_dit/release")(_release)
