"""Finding what other nodes have hooked into a MODEL's steps."""

import functools
import inspect
from typing import Any

from ...native.known_patches import chosen_kernel, is_chunked_feed_forward
from ...native.mirror.origins import home_of, is_foreign
from ..jobs import FAST_ATTENTION
from .engine_model import COMPILE_SETTINGS
from .fallback import WRAPPER

_OUR_KEYS = (FAST_ATTENTION, WRAPPER, "torch.compile")


def hooks_of(model: Any) -> list[str]:
    """Name other nodes' per-step hooks. These may keep state, as APG's momentum does, or read the whole latent."""
    options = model.model_options
    inner = options.get("transformer_options", {})
    found = [name for name in options if name not in ("transformer_options", COMPILE_SETTINGS)]
    for table in (model.wrappers, model.callbacks, inner.get("wrappers", {}), inner.get("callbacks", {})):
        for name, keyed in table.items():
            found += [f"a {name} hook" for key, each in keyed.items() if each and key not in _OUR_KEYS]
    found += [f"a patch under {name}" for name, each in inner.items() if has_pack_code(each)]
    inside = (name for name, each in model.object_patches.items() if not is_chunked_feed_forward(each))
    found += [f"a patch that replaces {name}" for name in inside if name.startswith("diffusion_model")]
    found += [f"a patch that replaces {name}" for name, each in model.object_patches.items() if _is_pack_function(each)]
    # What these two have runs in this process, where no worker sees that it keeps state.
    for module in (model.model, model.model.diffusion_model):
        found += ["a forward hook"] * bool(module._forward_hooks or module._forward_pre_hooks)
        found += [f"a replaced {name}" for name, each in vars(module).items() if _is_pack_function(each)]
    return found


def _is_pack_function(value: Any) -> bool:
    is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
    return is_function and has_pack_code(value) and not is_chunked_feed_forward(value)


def has_pack_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(has_pack_code, value.values() if isinstance(value, dict) else value))
    return is_foreign(value) and not chosen_kernel(value) and "comfy_extras" not in str(home_of(value))


def has_pack_code_around(model: Any) -> bool:
    """Whether a pack's code may see the arguments of the model's calls in this process."""
    options, modules = model.model_options, (model.model, model.model.diffusion_model)
    wrappers = [options.get("transformer_options", {}).get("wrappers", {}), model.wrappers]
    own = [each for module in modules for each in (*vars(module).values(), type(module).forward)]
    return (
        bool({"context_handler", "model_function_wrapper", "sampler_calc_cond_batch_function"} & options.keys())
        or has_pack_code([wrappers, model.model.apply_model])
        or any(
            map(_is_pack_function, (*own, *(each for name, each in model.object_patches.items() if "." not in name)))
        )
        or any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    )
