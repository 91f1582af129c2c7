"""Noticing what a node has changed on the diffusion model's own modules, bypassing ComfyUI's `ModelPatcher`.

Those modules never run, so such a change would be ignored.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ...dist_backend.errors import InputError, name_some


class _AsLoaded(NamedTuple):
    prefix: str
    module: Any
    kind: type
    attributes: frozenset[str]
    children: dict[str, Any]


class ModuleChanges:
    def __init__(self, model: Any) -> None:
        """`model` may be a weak proxy. Hooks on the top module and wrappers of its `forward` do run, so are allowed."""
        modules = [(f"{name}.", module) for name, module in model.named_modules() if name]
        self._loaded = [
            _AsLoaded(prefix, each, each.__class__, frozenset(vars(each)), dict(each._modules))
            for prefix, each in [("", model), *modules]
        ]

    def require_none(self) -> None:
        if found := list(self._find()):
            raise InputError(
                f"A node has changed the diffusion model itself: {name_some(found, 2)}. Parallel DiT does not support "
                "that yet. Load this model with the stock loader, or remove the node and use Free model and node cache."
            )

    def _find(self) -> Iterator[str]:
        """Describe each change. It runs at every step, since some packs change the model only during a call."""
        for prefix, module, kind, attributes, children in self._loaded:
            if prefix and (module._forward_hooks or module._forward_pre_hooks):
                yield f"a forward hook on {prefix[:-1]}"
            if module.__class__ is not kind:
                yield f"a replaced {prefix}__class__"
            for name in vars(module).keys() - attributes:
                if callable(getattr(kind, name, None)) and prefix + name != "forward" and not _is_own(module, name):
                    yield f"a replaced {prefix}{name}"
            if module._modules != children:
                yield from (f"a replaced {prefix}{name}" for name in _replaced(module, children))


def _is_own(module: Any, name: str) -> bool:
    """Whether the attribute is the class's own method, which a pack assigns to undo its change."""
    return getattr(vars(module)[name], "__func__", None) is getattr(module.__class__, name)


def _replaced(module: Any, children: dict[str, Any]) -> list[str]:
    """The names of the replaced children. An added child counts only in a list, since elsewhere it is never called."""
    names = module._modules | children if isinstance(module, nn.ModuleList | nn.Sequential) else children
    return [name for name in names if module._modules.get(name) is not children.get(name)]
