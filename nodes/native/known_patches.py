"""Patches that keep no state, and change only how a result is computed."""

import inspect
import re
from typing import Any

OVERRIDE = "optimized_attention_override"
# KJNodes' nodes that run a feed-forward on a part of the tokens at a time. The workers have only a part anyway.
_IN_CHUNKS = re.compile(r"(Wanffn|LTXVffn|MiniMaxFFN|Ideogram4FFN)ChunkPatch\.__get__\.<locals>\.wrapped_forward")
_STOCK_BACKEND = "ModelPatcher.set_model_optimized_attention.<locals>.optimized_attention_override"
_STOCK_KERNELS = {"attention_sage": "sage", "attention3_sage": "sage_3"} | {
    f"attention_{name}": "auto" for name in ("basic", "sub_quad", "split", "xformers", "pytorch", "flash", "chunked")
}


def is_chunked_feed_forward(value: Any) -> bool:
    return bool(_IN_CHUNKS.fullmatch(getattr(value, "__qualname__", "")))


def chosen_kernel(override: Any) -> str | None:
    """Our name for the attention kernel, if choosing one is all that this override does."""
    name = getattr(override, "__qualname__", "")
    if name == _STOCK_BACKEND:
        function = _closure(override)["optimized_attention"]
        return _STOCK_KERNELS.get(function.__name__) if function.__module__ == "comfy.ldm.modules.attention" else None
    # KJNodes' Patch Sage Attention, and its loaders.
    if name.endswith(".<locals>.attention_override_sage"):
        call = _closure(_closure(override).get("new_attention")).get("sage_func")
        return call and ("sage_3" if "sageattn3_blackwell" in _closure(call) else "sage")
    return None


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(inspect.unwrap(function)).nonlocals) if inspect.isfunction(function) else {}
