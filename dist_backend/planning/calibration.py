"""Fast attention's calibration: each approximation's error at each step and layer, and which to use."""

import contextlib
import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import InputError
from .approximations import AttentionMethod
from .config import CACHE_VARIABLE, cache_folder

log = logging.getLogger("parallel_dit")

VERSION = 1
# By step and layer: the relative errors of the last output, of the last residual, and of sharing across CFG.
# None marks an approximation that cannot be used.
Errors = list[list[list[float | None]]]
_EXACT = AttentionMethod(0)


def relative_errors(sums: Mapping[int, Tensor], steps: int) -> Errors:
    """Errors from `Pool.measure`'s sums, added up for each step. A step with no forward allows no approximation."""
    if not all(each[:, 0].isfinite().all() for each in sums.values()):
        raise InputError(
            "The model gave NaN or infinity while fast attention was being calibrated, so nothing was saved. "
            "Check that the workflow gives a picture without fast attention."
        )
    unknown = [[math.inf] * 3] * max(map(len, sums.values()), default=0)
    table = [(sums[step][:, 1:] / sums[step][:, :1]).tolist() if step in sums else unknown for step in range(steps)]
    return [[[each if math.isfinite(each) else None for each in layer] for layer in step] for step in table]


def choose_methods(errors: Errors, threshold: float) -> list[list[int]]:
    """Methods by step and layer. As in DiTFastAttn, a layer's error may be `threshold` times its depth, from 0 to 1."""
    layers = list(zip(*errors, strict=True))
    chosen = [list(_cheapest(steps, threshold * (at + 1) / len(layers))) for at, steps in enumerate(layers)]
    return [list(step) for step in zip(*map(_with_what_to_keep, chosen), strict=True)]


def _cheapest(steps: Sequence[Sequence[float | None]], most: float) -> Iterator[AttentionMethod]:
    """One layer's cheapest method at each step with an error under `most`. Summed changes bound the error of reuse."""
    of_output = of_residual = math.inf
    for errors in steps:
        share, window, cfg = (math.inf if each is None else each for each in errors)
        of_residual += window
        cheapest_first = {
            AttentionMethod.SHARE: of_output + share,
            AttentionMethod.WINDOW | AttentionMethod.CFG: of_residual + cfg,
            AttentionMethod.WINDOW: of_residual,
            AttentionMethod.CFG: cfg,
        }
        method = next((each for each, error in cheapest_first.items() if error < most), _EXACT)
        of_output = cheapest_first.get(method, 0)
        if not method & (AttentionMethod.SHARE | AttentionMethod.WINDOW):
            of_residual = of_output
        yield method


def _with_what_to_keep(methods: list[AttentionMethod]) -> list[int]:
    flagged = []
    for step, method in enumerate(methods):
        # Some samplers make two forwards in a step, so what this step reuses is kept too.
        computed = next((each for each in methods[step + 1 :] if each != AttentionMethod.SHARE), _EXACT)
        output = AttentionMethod.KEEP_OUTPUT if AttentionMethod.SHARE in methods[step : step + 2] else 0
        residual = AttentionMethod.KEEP_RESIDUAL if AttentionMethod.WINDOW in method | computed else 0
        flagged.append(int(method | output | residual))
    return flagged


def saved_or_measured(
    settings: Mapping[str, Any], stamp: str, measure: Callable[[], Errors], reuse: bool = True
) -> Errors:
    """The errors saved for `settings` (JSON data), or new ones if there are none for this `stamp` of the model file."""
    path = cache_folder() / "calibrations" / f"{_digest(settings)[:24]}.json"
    head = json.loads(json.dumps({"version": VERSION, "settings": settings, "model_stamp": stamp}))
    try:
        if reuse:
            return _read(path, head)
    except FileNotFoundError:
        log.info("Parallel DiT: calibrating fast attention, once for this model and these settings.")
    except (OSError, ValueError, RecursionError) as error:
        log.warning("Parallel DiT: the calibration %s cannot be used (%s). Calibrating again.", path, error)
    errors = measure()
    unfinished = path.with_suffix(f".{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(head | {"checksum": _digest(errors), "errors": errors}))
        unfinished.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        log.warning(
            "Parallel DiT: the calibration was not saved (%s). Set %s to another folder.", error, CACHE_VARIABLE
        )
    return errors


def _read(path: Path, head: Mapping[str, Any]) -> Errors:
    data = json.loads(path.read_bytes())
    if not isinstance(data, dict) or data.get("checksum") != _digest(data.get("errors")):
        raise ValueError("it is damaged")
    if differing := [name for name, value in head.items() if data.get(name) != value]:
        raise ValueError(f"its {differing[0]} is stale")
    return data["errors"]


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
