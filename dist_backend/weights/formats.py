"""Recognising ComfyUI's quantised layers in a header, and checking that each has the scales that it needs."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import name_some
from .header import AGAIN, FP8, Header, Stored, Weight
from .reader import read_tensor

_MARK = ".comfy_quant"
_LEGACY_MARK = "scaled_fp8"
_LEGACY_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_LONGEST_MARK = 2**16
_DEFAULTS = {
    "full_precision_matrix_mult": False,
    "convrot": False,
    "convrot_groupsize": 256,
    "group_size": 16,
    "linear_dtype": "int4",
}
_OTHER = "Use another file of this model."

# (rows, columns, options) -> the numbers of elements that a scale may have.
Counts = Callable[[int, int, Mapping[str, Any]], tuple[int, ...]]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _one(rows: int, columns: int, options: Mapping[str, Any]) -> tuple[int, ...]:
    return (1,)


def _each_row(rows: int, columns: int, options: Mapping[str, Any]) -> tuple[int, ...]:
    return (rows,)


def _one_or_each_row(rows: int, columns: int, options: Mapping[str, Any]) -> tuple[int, ...]:
    return (1, rows)


def _tiled(group: int) -> Counts:
    """One scale for each `group` columns, in cuBLAS's tiles of 128 by 4."""
    return lambda rows, columns, options: (round_up(rows, 128) * round_up(columns // group, 4),)


@dataclass(frozen=True)
class Format:
    dtypes: tuple[torch.dtype, ...]
    needs: Mapping[str, Counts]
    values_per_byte: int = 1
    padding: int = 1
    always_rotated: bool = False


FORMATS = {
    "float8_e4m3fn": Format(FP8, {"weight_scale": _one_or_each_row}),
    "float8_e5m2": Format(FP8[::-1], {"weight_scale": _one_or_each_row}),
    "int8_tensorwise": Format((torch.int8,), {"weight_scale": _one_or_each_row}),
    "mxfp8": Format((torch.float8_e4m3fn,), {"weight_scale": _tiled(32)}, padding=32),
    "nvfp4": Format((torch.uint8,), {"weight_scale": _tiled(16), "weight_scale_2": _one}, 2, padding=16),
    "convrot_w4a4": Format((torch.int8, torch.uint8), {"weight_scale": _each_row}, 2, always_rotated=True),
    "asym_w4a8_int8": Format(
        (torch.int8, torch.uint8),
        {
            "weight_s_rel": lambda rows, columns, options: (rows * columns // options["group_size"],),
            "weight_s_channel": _each_row,
        },
        2,
        always_rotated=True,
    ),
}
_OPTIONAL: dict[str, Counts] = {
    "input_scale": _one,
    "pre_quant_scale": lambda rows, columns, options: (columns,),
    "weight_codebook": lambda rows, columns, options: (16,),
}
_SCALES = {*_OPTIONAL, *(name for each in FORMATS.values() for name in each.needs)}


def recognise(header: Header, prefix: str) -> Header:
    """`header` with each marked layer's tensors folded into one `Weight`."""
    entries = dict(header.entries)
    marks = _legacy_marks(entries) | _tensor_marks(header, entries) | _header_marks(header, prefix)
    for layer, mark in marks.items():
        if f"{layer}.weight" in entries:
            entries[f"{layer}.weight"] = _quantised(header, layer, mark, entries)
    # An `input_scale` that is still here belongs to an unquantised layer, which has no use for it.
    entries = {name: weight for name, weight in entries.items() if not name.endswith(".input_scale")}
    if stray := [name for name in entries if _is_unapplied_scale(name, entries)]:
        raise header.error(f"has scales that no layer's quantisation format calls for: {name_some(stray)}. {_OTHER}")
    return replace(header, entries=entries)


def _is_unapplied_scale(name: str, entries: Mapping[str, Weight]) -> bool:
    """Whether `name` is a scale without which its layer's weight is wrong. Any other stray scale is harmless."""
    layer, _, role = name.rpartition(".")
    weight = entries.get(f"{layer}.weight") if role in _SCALES or role in _LEGACY_NAMES else None
    return weight is not None and weight.format is None and weight.data.dtype.itemsize == 1


def require_known(header: Header) -> None:
    for name, weight in header.entries.items():
        if name.endswith(".weight") and weight.format is None and not weight.data.dtype.is_floating_point:
            raise header.error(f"stores {name} as {weight.data.dtype} and names no quantisation format. {_OTHER}")


def _legacy_marks(entries: dict[str, Weight]) -> dict[str, Any]:
    flag = entries.pop(_LEGACY_MARK, None)
    if flag is None:
        return {}
    for name in list(entries):
        layer, _, last = name.rpartition(".")
        if last in _LEGACY_NAMES:
            entries[f"{layer}.{_LEGACY_NAMES[last]}"] = entries.pop(name)
    mark = {"format": "float8_e4m3fn", "full_precision_matrix_mult": math.prod(flag.shape) == 2}
    return {name.removesuffix(".weight_scale"): mark for name in entries if name.endswith(".weight_scale")}


def _tensor_marks(header: Header, entries: dict[str, Weight]) -> dict[str, Any]:
    marks = {}
    for name in [name for name in entries if name.endswith(_MARK)]:
        data = entries.pop(name).data
        try:
            text = read_tensor(Stored(torch.uint8, (min(data.size, _LONGEST_MARK),), data.extents)).numpy().tobytes()
            marks[name.removesuffix(_MARK)] = json.loads(text)
        except (ValueError, RecursionError):
            raise header.error(f"has a {name} that is not JSON. {AGAIN}") from None
    return marks


def _header_marks(header: Header, prefix: str) -> dict[str, Any]:
    try:
        layers = json.loads(header.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"].items()
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise header.error(f"has _quantization_metadata that cannot be read. {AGAIN}") from None
    # A checkpoint's list covers its text encoder too.
    named = {layer.removeprefix(prefix): mark for layer, mark in layers}
    return {layer: mark for layer, mark in named.items() if f"{layer}.weight" in header.entries}


def _quantised(header: Header, layer: str, mark: Any, entries: dict[str, Weight]) -> Weight:
    name = mark.get("format") if isinstance(mark, dict) else mark
    if not isinstance(mark, dict) or not isinstance(name, str) or name not in FORMATS:
        raise header.unsupported(
            f"quantises {layer} as {name!r:.40}, which Parallel DiT does not know. It knows {', '.join(FORMATS)}. "
            "Update it, or use another file.",
            f"weights in the format {name!s:.40}",
        )
    kind, shape = FORMATS[name], header.shape(f"{layer}.weight")
    data = entries[f"{layer}.weight"].data
    # ComfyUI rounds a wider weight to fp8 if its mark says so.
    rounds = name.startswith("float8") and data.dtype.is_floating_point
    if not (data.dtype in kind.dtypes or rounds) or not (len(shape) == 2 or (rounds and shape)):
        raise header.error(f"marks {layer} as {name}, but its weight is {data.dtype} of shape {list(shape)}. {AGAIN}")
    rows, columns = shape[0], math.prod(shape[1:]) * kind.values_per_byte
    options = _options(header, layer, mark)
    if name == "asym_w4a8_int8" and (groups := entries.get(f"{layer}.weight_s_rel")):
        # Newer comfy-kitchens also pack other numbers of bits under this name. Only the rows' length says how many.
        bits = 8 * data.size / max(1, math.prod(groups.shape) * options["group_size"])
        if bits in (3, 5, 6):
            thing = f"{name} weights of {bits:.0f} bits"
            raise header.unsupported(f"has {thing}, and Parallel DiT reads only those of 4. {_OTHER}", thing)
    if (kind.always_rotated or options["convrot"]) and columns % options["convrot_groupsize"]:
        raise header.error(f"rotates {layer}'s {columns} columns in groups of {options['convrot_groupsize']}. {AGAIN}")
    scales = {}
    for role, counts in {**_OPTIONAL, **kind.needs}.items():
        scale = entries.pop(f"{layer}.{role}", None)
        if scale is None and role in kind.needs:
            raise header.error(f"marks {layer} as {name}, but lacks its scale {layer}.{role}. {AGAIN}")
        if scale is not None:
            if math.prod(scale.shape) not in counts(rows, columns, options):
                raise header.error(
                    f"has {layer}.{role} of shape {list(scale.shape)}, which does not fit {name} of "
                    f"{rows} by {columns}. {AGAIN}"
                )
            scales[role] = scale.data
    return Weight((rows, columns) if len(shape) == 2 else shape, data, name, scales, options, kind.padding)


def _options(header: Header, layer: str, mark: dict[str, Any]) -> dict[str, Any]:
    given = (mark["params"] if isinstance(mark.get("params"), dict) else {}) | mark
    options = {name: given.get(name, default) for name, default in _DEFAULTS.items()}
    sizes = options["convrot_groupsize"], options["group_size"]
    if not all(type(size) is int and size > 0 for size in sizes) or options["linear_dtype"] not in ("int4", "int8"):
        raise header.error(f"gives {layer} quantisation settings that cannot be used: {mark!r:.200}. {AGAIN}")
    return options
