"""A GGUF file's table of contents."""

import os
from fnmatch import fnmatchcase
from typing import Any

import torch

from .header import AGAIN, Extent, Header, Stored, Weight, file_error, stamp_of

MAGIC = b"GGUF"
QUANTISED = ("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS")
_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Converters drop a shape's leading 1s. These are the tensors that have some, with their true numbers of dims.
_SIDES = {
    "*_pad_token": 2,
    "*txtfusion.projector.weight": 2,
    "*keyframes_abs_pos_embedding": 2,
    "*pos_embed": 3,
    "*patch_embed.pos_embedding": 3,
    "*.modulation": 3,
    "*img_emb.emb_pos": 3,
    "*face_encoder.padding_tokens": 4,
    "*motion_encoder.enc.net_app.convs.*.bias": 4,
}


def read_gguf(path: str) -> Header:
    try:
        import gguf
    except ImportError:
        raise file_error(path, "needs the gguf package. Install the pack's requirements.txt.") from None
    stamp = stamp_of(os.stat(path))
    try:
        reader = gguf.GGUFReader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, ArithmeticError, TypeError, MemoryError, RecursionError) as error:
        raise file_error(path, f"is a truncated or damaged GGUF file ({error!s:.100}). {AGAIN}") from None
    if reader.byte_order != "I":
        raise file_error(path, "is a big-endian GGUF file. Use a little-endian one.")
    weights = {tensor.name: _weight(path, stamp, tensor, fields) for tensor in reader.tensors}
    return Header(path, stamp, weights, {name: value for name, value in fields.items() if isinstance(value, str)})


def _weight(path: str, stamp: str, tensor: Any, fields: dict[str, Any]) -> Weight:
    # GGUF lists dims last to first. Converters reshape some tensors to fit its blocks, and note the true shape.
    shape = tuple(fields.get(f"comfy.gguf.orig_shape.{tensor.name}") or reversed(tensor.shape.tolist()))
    sides = next((count for pattern, count in _SIDES.items() if fnmatchcase(tensor.name, pattern)), 0)
    shape = (1,) * (sides - len(shape)) + shape
    kind, extents = tensor.tensor_type.name, (Extent(path, stamp, int(tensor.data_offset), int(tensor.n_bytes)),)
    if torch.Size(shape).numel() != tensor.n_elements:
        raise file_error(path, f"gives {tensor.name} two shapes of different sizes. {AGAIN}")
    if kind in _PLAIN:
        return Weight.plain(Stored(_PLAIN[kind], shape, extents))
    if kind not in QUANTISED:
        raise file_error(
            path, f"stores {tensor.name} as {kind}, which Parallel DiT cannot read. Use {', '.join(QUANTISED)} or BF16."
        )
    return Weight(shape, Stored(torch.uint8, tuple(tensor.data.shape), extents), kind)
