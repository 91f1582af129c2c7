"""Serving the nodes' help pages where the editor looks for them, when the pack's folder has a dot in its name."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

# Not resolved, since the editor knows a linked folder by the link's name.
_PACK = Path(os.path.abspath(__file__)).parents[3]


def register(routes: web.RouteTableDef) -> None:
    """The editor cuts the folder's name at its first dot, and would show a table of tooltips that does not fit."""
    if "." in _PACK.name:
        known_as = quote(re.split(r"[.@]", _PACK.name)[0])
        routes.get(f"/extensions/{known_as}/docs/{{page:ParallelDiT[A-Za-z]+[.]md}}")(_page)


async def _page(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_PACK / "web" / "docs" / request.match_info["page"])
