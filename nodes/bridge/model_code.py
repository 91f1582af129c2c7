"""The code of ComfyUI that a model runs: which names it mentions, and what node packs have replaced in it."""

import operator
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ..native.mirror.code import names_in
from ..native.mirror.origins import home_of, is_foreign

_PACKAGES = ("comfy.ldm.", "comfy.ops", "comfy.rmsnorm")


def _modules_behind(model: nn.Module) -> list[ModuleType]:
    pending = [base.__module__ for kind in {type(each) for each in model.modules()} for base in kind.__mro__]
    found: dict[str, ModuleType] = {}
    while pending:
        if (name := pending.pop()).startswith(_PACKAGES) and name not in found and name in sys.modules:
            found[name] = sys.modules[name]
            used = vars(found[name]).values()
            pending += (each.__name__ if isinstance(each, ModuleType) else str(home_of(each)) for each in used)
            # Such as `comfy.ldm.common_dit`, which is reached through `comfy`.
            names = set().union(*map(names_in, (each.__code__ for each in _functions(found[name]))))
            pending += (
                each for each in list(sys.modules) if each.startswith(_PACKAGES) and names.issuperset(each.split("."))
            )
    return list(found.values())


def _classes(owner: Any, module: str) -> Iterator[type]:
    for each in vars(owner).values():
        if isinstance(each, type) and each.__module__ == module and each is not owner:
            yield from (each, *_classes(each, module))


def _functions(module: ModuleType) -> Iterator[FunctionType]:
    for owner in (module, *_classes(module, module.__name__)):
        for each in vars(owner).values():
            each = getattr(each, "__func__", each) if isinstance(each, staticmethod | classmethod) else each
            while isinstance(each, FunctionType):
                yield each
                each = vars(each).get("__wrapped__")


class ModelCode:
    def __init__(self, model: nn.Module) -> None:
        modules = _modules_behind(model)
        used = {base for kind in {type(each) for each in model.modules()} for base in kind.__mro__}
        # A class that the model has no instance of can still be used, unless it is another model's layer.
        classes = {each for module in modules for each in _classes(module, module.__name__)}
        classes = {each for each in classes if each in used or not issubclass(each, nn.Module)}
        self._owners: list[Any] = [*modules, *classes, nn.functional]
        self._names = frozenset().union(*(names_in(each.__code__) for module in modules for each in _functions(module)))
        self._seen: list[Any] = []
        self._overrides: tuple[tuple[Any, str, Any], ...] = ()

    def may_read(self, name: object) -> bool:
        """False for an option or an attribute that the code never mentions."""
        return (
            not (isinstance(name, str) and name.isidentifier())
            or name in self._names
            or name == "forward"
            or name[:2] == "__"
        )

    def overrides(self) -> tuple[tuple[Any, str, Any], ...]:
        """What packs have set on these classes and modules: (where, the name, the value)."""
        now = [value for owner in self._owners for value in vars(owner).values()]
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            found = ((owner, *each) for owner in self._owners for each in vars(owner).items())
            self._overrides = tuple(each for each in found if self.may_read(each[1]) and is_foreign(each[2]))
            self._seen = now
        return self._overrides
