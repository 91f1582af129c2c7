"""Making a saved workflow's models parallel, and stock again. Nothing else in it changes."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ...dist_backend.errors import InputError
from .formats import Opened, open_workflow
from .kinds import PARALLEL, STOCK
from .report import Conversion, Host
from .to_parallel import ToParallel
from .to_stock import to_stock

__all__ = ["PARALLEL", "STOCK", "Conversion", "Host", "parallelise", "restore"]


def parallelise(workflow: Mapping[str, Any], host: Host | None = None, config: str | None = None) -> Conversion:
    """`config` is the id of the config node to connect, if there are several."""
    return _on_a_copy(workflow, host or Host(), lambda *given: ToParallel(*given).run(config))


def restore(workflow: Mapping[str, Any], host: Host | None = None) -> Conversion:
    return _on_a_copy(workflow, host or Host(), to_stock)


def _on_a_copy(
    workflow: Mapping[str, Any], host: Host, change: Callable[[Opened, Host, Conversion], None]
) -> Conversion:
    try:
        result = Conversion(json.loads(json.dumps(workflow)))
        change(opened := open_workflow(result.workflow, host.outputs), host, result)
        opened.finish()
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(
            f"This is not a workflow as ComfyUI saves it ({error!r:.200}), so it was left as it is. "
            "Open it in the editor, and save it again."
        ) from error
    return result
