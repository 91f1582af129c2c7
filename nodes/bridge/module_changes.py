"""Noticing what a node has changed on the diffusion model's own modules. The family engine would not see it."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..native.mirror.classify import LOAD_STATE
from .known_patches import is_chunked_feed_forward
from .model_code import ModelCode

_PLAIN = (bool, int, float, str, tuple, type(None))
# The last three are what stock sets on Qwen-Image 2.1 as a run starts, for a cache that changes no result.
_NOT_CHANGES = ("training", "_modules", "current_patcher", "prefix_cache", "prefix_cache_enabled")


class _AsLoaded(NamedTuple):
    prefix: str
    module: nn.Module
    kind: type
    attributes: dict[str, Any]
    children: dict[str, Any]


class ModuleChanges:
    def __init__(self, model: nn.Module, code: ModelCode) -> None:
        """Hooks on the top module and a replaced `forward` there run in this process, so they do not count."""
        self._code = code
        self._loaded = [
            _AsLoaded(f"{name}." * bool(name), each, type(each), dict(vars(each)), dict(each._modules))
            for name, each in model.named_modules()
        ]

    def find(self) -> Iterator[str]:
        """Describe each change. It runs at every step, since some packs change the model only during a call."""
        for owner, name, _ in self._code.overrides():
            yield f"a replaced {owner.__name__}.{name}"
        for prefix, module, kind, attributes, children in self._loaded:
            if prefix and (module._forward_hooks or module._forward_pre_hooks):
                yield f"a forward hook on {prefix[:-1]}"
            if type(module) is not kind:
                yield f"a replaced {prefix}__class__"
            if module._modules != children:
                yield from (f"a replaced {prefix}{name}" for name in _replaced(module, children))
            now = vars(module)
            if len(now) == len(attributes) and all(map(operator.is_, now.values(), attributes.values())):
                continue
            found = [name for name in {*now, *attributes} if self._differs(module, name, attributes)]
            yield from (f"a replaced {prefix}{name}" for name in sorted(found) if prefix + name != "forward")
            if not found and "forward" not in now:
                # So that the next step sees at a glance that nothing has changed.
                attributes.clear()
                attributes.update(now)

    def _differs(self, module: nn.Module, name: str, attributes: dict[str, Any]) -> bool:
        old, new = (each.get(name, getattr(type(module), name, None)) for each in (attributes, vars(module)))
        if name in LOAD_STATE or name in _NOT_CHANGES or _function(old, module) is _function(new, module):
            return False
        if name == "forward" and is_chunked_feed_forward(new):
            return False
        if type(old) in _PLAIN and type(old) is type(new) and repr(old) == repr(new):
            return False
        return hasattr(type(module), name) or self._code.may_read(name)


def _function(value: Any, module: nn.Module) -> Any:
    """A pack undoes its change by assigning the method that it found, which is the class's own, bound."""
    return value.__func__ if getattr(value, "__self__", None) is module else value


def _replaced(module: Any, children: dict[str, Any]) -> list[str]:
    """The names of the replaced children. An added child counts only in a list, since elsewhere it is never called."""
    names = module._modules | children if isinstance(module, nn.ModuleList | nn.Sequential) else children
    return [name for name in names if module._modules.get(name) is not children.get(name)]
