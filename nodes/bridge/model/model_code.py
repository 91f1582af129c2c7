"""The code that a model runs: which names it mentions, and what node packs have changed in it."""

import ast
import functools
import operator
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import comfy.float
import comfy.lora
import comfy.model_patcher
import torch
from torch import nn

from ...native.calls import Overrides
from ...native.mirror import baseline
from ...native.mirror.code import names_in
from ...native.mirror.kinds import Absent
from ...native.mirror.origins import home_of, is_foreign, is_own, is_stock_module

_PACKAGES = ("comfy.ldm.", "comfy.ops", "comfy.rmsnorm")
# These modules manage the process's devices, which packs often take over. Only the functions listed change values.
_OF_THE_PROCESS = (
    *("comfy.model_management", "comfy.memory_management", "comfy.model_prefetch", "comfy_aimdo"),
    *("logging", "os", "sys", "torch.cuda"),
)
_CASTS = ("cast_to", "cast_to_device", "lora_compute_dtype")
_GLOBAL_HOOKS = [name for name in vars(nn.modules.module) if name.startswith("_global_forward")]


class _Source:
    """What a module's file says, which is all that shows a change from before this pack was loaded."""

    def __init__(self, module: ModuleType) -> None:
        tree = ast.parse(Path(file).read_bytes() if (file := vars(module).get("__file__")) else "")
        nodes = list(ast.walk(tree))
        # Its own functions assign to these.
        self.variables = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        # What it takes from other modules: (the module, the name).
        self.borrowed = {(found, each.attr) for each in nodes if (found := _module_before_dot(each, module))}  # type: ignore[attr-defined]
        stores = Counter(each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        self.constants = {(module, name): each for name, each in _literals(tree.body) if stores[name] == 1}
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.decorator_list and (cls := vars(module).get(node.name)):
                is_plain = type(cls) is type and cls.__module__ == module.__name__
                self.constants |= {(cls, name): each for name, each in _literals(node.body) if is_plain}


_source_of = functools.cache(_Source)


def _module_before_dot(node: ast.AST | None, module: ModuleType) -> ModuleType | None:
    if not isinstance(node, ast.Attribute):
        return None
    inner = node.value
    outer = module if isinstance(inner, ast.Name) else _module_before_dot(inner, module)
    found = outer and vars(outer).get(getattr(inner, "id", None) or getattr(inner, "attr", ""))
    return found if isinstance(found, ModuleType) else None


def _literals(body: list[ast.stmt]) -> Iterator[tuple[str, Any]]:
    for node in body:
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and isinstance(targets[0], ast.Name):
            try:
                value = baseline.contents(ast.literal_eval(node.value))
            except (ValueError, TypeError):
                continue
            if value:
                yield targets[0].id, value


class WatchedCode:
    def __init__(self, modules: Collection[ModuleType], classes: Iterable[type], names: Collection[str]) -> None:
        """Watches the attributes with these `names`, and whatever the modules' code takes from other modules."""
        self._names, sources = names, [_source_of(each) for each in modules if each.__name__.startswith("comfy.")]
        functions = {
            each for module in modules for each in baseline.functions_of(module) if self.may_read(each.__name__)
        }
        functions = {each for each in functions if str(home_of(each)).startswith("comfy.")}
        self._owners: list[Any] = [*modules, *classes]
        self._variables = {name for each in sources for name in each.variables}
        self._constants = {key: value for each in sources for key, value in each.constants.items()}
        borrowed = {pair for each in sources for pair in each.borrowed if self.may_read(pair[1]) and _has_values(*pair)}
        self._borrowed = [(module, name) for module, name in borrowed if module not in modules]
        self._fields = [(each, name) for each in functions for name in baseline.FUNCTION_FIELDS]
        self._tables = [(each, name) for each in self._owners for name in baseline.tables_at_first(each)]
        self._seen: tuple[list[Any], list[Any]] = [], []
        self._overrides: Overrides = ()

    def may_read(self, name: object) -> bool:
        """False for an option or an attribute that the code never mentions."""
        return (
            not (isinstance(name, str) and name.isidentifier())
            or name in self._names
            or name == "forward"
            or name[:2] == "__"
        )

    def overrides(self) -> Overrides:
        now = [value for owner in self._owners for value in vars(owner).values()]
        now += [vars(module).get(name) for module, name in self._borrowed]
        now += [getattr(function, name) for function, name in self._fields]
        tables = [baseline.contents(vars(owner).get(name)) for owner, name in self._tables]
        before, tables_before = self._seen
        if len(now) != len(before) or not all(map(operator.is_, now, before)) or tables != tables_before:
            own = [(owner, name) for owner in self._owners for name in vars(owner) if self.may_read(name)]
            found = [
                (*each, baseline.attributes_of(each[0]).get(each[1])) for each in (*own, *self._borrowed, *self._fields)
            ]
            self._overrides, self._seen = tuple(each for each in found if self._is_changed(*each)), (now, tables)
        return self._overrides

    def _is_changed(self, owner: Any, name: str, value: Any) -> bool:
        if isinstance(value, ModuleType) or is_own(home := str(home_of(value))):
            return False
        if is_foreign(value) and name != "__loader__":
            return True
        if (first := baseline.attributes_at_first(owner).get(name, Absent)) is not value:
            # Python adds notes to classes as it goes, and torch's compiler wraps some of torch's functions.
            is_note = first is Absent and (value is None or (name[:2] == "__" and not callable(value)))
            is_torchs_own = type(value) is FunctionType and home.startswith("torch._")
            return not (is_note or is_torchs_own or name in self._variables)
        expected = self._constants.get((owner, name)) or baseline.tables_at_first(owner).get(name)
        return expected is not None and baseline.contents(value) != expected


def _has_values(module: ModuleType, name: str) -> bool:
    is_of_the_process = f"{module.__name__}.".startswith(tuple(f"{each}." for each in _OF_THE_PROCESS))
    return name in _CASTS or not (is_of_the_process or name.startswith("PROGRESS_BAR") or name == "load")


def _names_in(functions: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(names_in(each.__code__) for each in functions if type(each) is FunctionType))


def _modules_behind(kinds: Iterable[type]) -> list[ModuleType]:
    pending = [each.__module__ for each in kinds]
    found: dict[str, ModuleType] = {}
    while pending:
        if (name := pending.pop()).startswith(_PACKAGES) and name not in found and name in sys.modules:
            found[name] = sys.modules[name]
            used = vars(found[name]).values()
            pending += (each.__name__ if isinstance(each, ModuleType) else str(home_of(each)) for each in used)
            # Such as `comfy.ldm.common_dit`, which is reached through `comfy`.
            pending += (module.__name__ for module, _ in _source_of(found[name]).borrowed)
    return list(found.values())


class ModelCode(WatchedCode):
    def __init__(self, model: nn.Module) -> None:
        used = {base for kind in {type(each) for each in model.modules()} for base in kind.__mro__[:-1]}
        modules = _modules_behind(used)
        # A class that the model has no instance of can still be used, unless it is another model's layer.
        classes = {
            each for module in modules for each in baseline.classes_of(module) if not issubclass(each, nn.Module)
        }
        layers = {each for each in used if is_stock_module(each.__module__)}
        names = _names_in(each for module in modules for each in baseline.functions_of(module))
        names |= _names_in(vars(each).get(name) for each in layers for name in ("forward", "_conv_forward", "__call__"))
        super().__init__([*modules, nn.functional], {*classes, *layers, torch.Tensor}, names | {"_call_impl"})

    def overrides(self) -> Overrides:
        hooks = ((nn.modules.module, name, vars(nn.modules.module)[name]) for name in _GLOBAL_HOOKS)
        return *super().overrides(), *(each for each in hooks if each[2])


@functools.cache
def lora_code() -> WatchedCode:
    """The code that adds a LoRA, or any other patch, to a weight."""
    patcher = comfy.model_patcher
    adapters = [each for name, each in list(sys.modules.items()) if name.startswith("comfy.weight_adapter.")]
    classes = [
        patcher.ModelPatcher,
        patcher.LowVramPatch,
        *(each for one in adapters for each in baseline.classes_of(one)),
    ]
    entries = ("calculate_weight", "patch_weight_to_device")
    first = (baseline.attributes_at_first(each).get(name) for each in (comfy.lora, *classes[2:]) for name in entries)
    names = _names_in([*first, *baseline.functions_of(comfy.float)]) | {*entries, "stochastic_rounding"}
    return WatchedCode([comfy.lora, comfy.float, *adapters], classes, names)
