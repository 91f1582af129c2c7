"""A transformer's shape and a call's tokens, estimated from the names and the sizes in its file's header.

`parallel-dit plan` works from this, and so needs no ComfyUI. A real run is planned from a trace of its first call.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..planning.config import FROM_HIDDEN_STATE
from ..planning.cost import LayerShape, ModelShape, Work
from ..planning.placement import Footprint
from ..utils.block_lists import main_by_size
from ..utils.limits import require_few_tokens
from .header import Header

_IN_BLOCK = re.compile(r"(.*?\.\d+)\.(.+)\.weight")
# Layers that act once for each row, and those of another stream than the picture's.
_NOT_BY_TOKEN = re.compile(r"mod|ada_?ln|norm|txt_|context|add_[qkv]|to_add|audio|_img\b", re.IGNORECASE)
_CROSS = re.compile(r"(cross_attn|attn2)\.")
_HEAD_NORM = re.compile(r"(norm_q|q_norm|ln_q|query_norm|qnorm)\.(weight|scale)$")
_USUAL_HEAD = 128


class _Latent(NamedTuple):
    # The pixels along a token's side.
    side: int = 16
    # So many frames after the first make so many more frames of tokens.
    frames: tuple[int, int] = (4, 1)


def _latent_of(header: Header) -> _Latent:
    names = header.entries
    if "video_patch_proj.weight" in names:
        # MiniMax H3.
        return _Latent(32, (17, 5))
    if "patchify_proj.weight" in names or {"proj_in.weight", "time_embed.linear.weight"} <= names.keys():
        # LTX.
        return _Latent(32, (8, 1))
    # Wan 2.2's 5B has a latent of 48 channels.
    is_deep = "patch_embedding.weight" in names and names["patch_embedding.weight"].shape[1] == 48
    output = names.get("head.head.weight") or names.get("proj_out.weight")
    return _Latent(32) if is_deep and output and output.shape[0] == 4 * 48 else _Latent()


def work_of(header: Header, batch: int, width: int, height: int, frames: int, text: int = 512) -> Work:
    side, (every, count) = _latent_of(header)
    image = (1 + math.ceil((frames - 1) * count / every)) * math.ceil(width / side) * math.ceil(height / side)
    require_few_tokens(image)
    return Work(batch, {"image": image, "text": text})


def _blocks(header: Header) -> dict[str, dict[str, tuple[int, ...]]]:
    """The matrices of each block in the main lists."""
    blocks: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, weight in header.entries.items():
        if len(weight.shape) == 2 and (found := _IN_BLOCK.fullmatch(name)):
            blocks[found[1]][found[2]] = weight.shape
    sizes: Counter[str] = Counter()
    for name, layers in blocks.items():
        sizes[name.rpartition(".")[0]] += sum(map(math.prod, layers.values())) * (len(layers) > 1)
    if not any(sizes.values()) or any(name.startswith(("input_blocks.", "down_blocks.")) for name in header.entries):
        raise header.error("has no list of transformer blocks whose tokens could be shared out. Choose another model.")
    main = main_by_size(sizes)
    return {name: layers for name, layers in blocks.items() if name.rpartition(".")[0] in main}


def _unpacked(header: Header, name: str, shape: tuple[int, ...], widths: Mapping[int, int]) -> tuple[int, int]:
    """Formats of four bits keep two values in a byte, so that their rows are half as long as any layer's output."""
    is_integer = not header.entries[name].data.dtype.is_floating_point and not header.entries[name].packing
    return shape[0], shape[1] * (2 if is_integer and widths.get(2 * shape[1], 0) > widths.get(shape[1], 0) else 1)


def shape_of(header: Header, itemsize: int) -> ModelShape:
    blocks = _blocks(header)
    outputs = Counter(shape[0] for layers in blocks.values() for shape in layers.values())
    by_token = [
        {
            name: _unpacked(header, f"{block}.{name}.weight", shape, outputs)
            for name, shape in layers.items()
            if not _NOT_BY_TOKEN.search(name)
        }
        for block, layers in blocks.items()
    ]
    sides = Counter(side for layers in by_token for shape in layers.values() for side in shape)
    ((width, _),) = sides.most_common(1) or [(1, 0)]
    norms = (each.shape[0] for name, each in header.entries.items() if _HEAD_NORM.search(name) and each.shape)
    heads = max(1, width // next((each for each in norms if each < width), _USUAL_HEAD))
    has_text_layers = any(re.search("context|txt_|add_q", name) for layers in blocks.values() for name in layers)
    is_joint = has_text_layers or not any(_CROSS.match(name) for layers in by_token for name in layers)
    tokens, square = ("text", "image") if is_joint else ("image",), width * width
    terms: Counter[tuple[object, ...]] = Counter()
    for layers in by_token:
        terms[tokens, tokens, heads, width, 2 * square, 2 * square] += 1
        if not is_joint:
            # The prompt's keys and values are computed once a run.
            terms[tokens, ("text",), heads, width, 2 * square, 0] += 1
        others = sum(math.prod(shape) for name, shape in layers.items() if is_joint or not _CROSS.match(name))
        rest = max(0, others - 4 * square)
        terms[tokens, (), 0, rest // (2 * width), rest, 0] += 1
    listed = [LayerShape(count, *term) for term, count in terms.items()]  # type: ignore[arg-type]
    is_fused = any(shape[0] == 3 * width for layers in by_token for shape in layers.values())
    swaps = FROM_HIDDEN_STATE[: 1 if is_fused or is_joint else 2]
    return ModelShape(listed, tokens, len(blocks), width, itemsize, swaps, is_fused=is_fused, is_joint=has_text_layers)


def footprint_of(header: Header, shape: ModelShape) -> Footprint:
    """Weights of 16 bits or more are taken to be converted to the dtype that the model computes in."""
    sizes = {
        name: each.data.size // each.data.dtype.itemsize * (shape.itemsize if each.data.dtype.itemsize > 1 else 1)
        for name, each in header.entries.items()
    }
    in_order = sorted(
        _blocks(header).items(), key=lambda each: (each[0].rpartition(".")[0], int(each[0].rpartition(".")[2]))
    )
    blocks = [sum(sizes[f"{block}.{name}.weight"] for name in layers) for block, layers in in_order]
    # A feed-forward's hidden layer, its gate or its rounded copy, and about eight tensors of the model's width.
    token = (2 * max(term.inner for term in shape.terms) + 8 * shape.width) * shape.itemsize
    return Footprint(sum(sizes.values()) - sum(blocks), sum(blocks), max(blocks), 0, token, blocks=blocks)
