"""Noticing what a node has changed on the diffusion model's own modules. A worker that reads the file would lack it."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ...native.calls import Overrides
from ...native.known_patches import is_chunked_feed_forward
from ...native.mirror.baseline import contents, tables_in
from ...native.mirror.classify import LOAD_STATE
from ...native.mirror.origins import is_foreign, is_pack_code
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
    # The contents of the attributes that can be changed in place.
    tables: dict[str, Any]


class ModuleChanges:
    def __init__(self, model: nn.Module, code: ModelCode) -> None:
        """Hooks on the top module and a replaced `forward` there run in this process, so they do not count."""
        self._code = code
        self._loaded = [
            _AsLoaded(f"{name}." * bool(name), each, type(each), dict(vars(each)), dict(each._modules), _tables(each))
            for name, each in model.named_modules()
        ]

    def find(self) -> Iterator[str]:
        """Describe each change. It runs at every step, since some packs change the model only during a call."""
        yield from describe(self._code.overrides())
        for prefix, module, kind, attributes, children, tables in self._loaded:
            for name in (name for name, before in tables.items() if contents(vars(module).get(name)) != before):
                yield f"a change to {prefix}{name}"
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


def has_hooks_or_patches(model: nn.Module, patcher: Any) -> bool:
    """For a model that another loader has made, so that its first state is not known."""
    if patcher and (patcher.patches or patcher.object_patches):
        return True
    methods = {type(each).forward for each in model.modules()}
    is_replaced = any(is_foreign(each) and is_pack_code(getattr(each, "__globals__", {})) for each in methods)
    return is_replaced or any(
        "forward" in vars(each) or each._forward_hooks or each._forward_pre_hooks for each in model.modules()
    )


def describe(overrides: Overrides) -> list[str]:
    return [
        "a forward hook on every module" if name.startswith("_global_") else f"a replaced {owner.__name__}.{name}"
        for owner, name, _ in overrides
    ]


def _tables(module: nn.Module) -> dict[str, Any]:
    return tables_in({name: each for name, each in vars(module).items() if name[0] != "_" and name not in LOAD_STATE})


def _function(value: Any, module: nn.Module) -> Any:
    """A pack undoes its change by assigning the method that it found, which is the class's own, bound."""
    return value.__func__ if getattr(value, "__self__", None) is module else value


def _replaced(module: Any, children: dict[str, Any]) -> list[str]:
    """The names of the replaced children. An added child counts only in a list, since elsewhere it is never called."""
    names = module._modules | children if isinstance(module, nn.ModuleList | nn.Sequential) else children
    return [name for name in names if module._modules.get(name) is not children.get(name)]
