"""The kinds for code that a worker cannot import: functions, classes, and the globals that they use."""

import builtins
import contextlib
import dis
import enum
import functools
import importlib
import importlib.util
import operator
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from .kinds import Absent, Kind, Recipe, put
from .origins import OWN_PACKAGE, is_importable, is_own
from .unavailable import Unavailable

_SERVER_MODULES = ("server.", "execution.", "app.", "api_server.", f"{OWN_PACKAGE}.nodes.bridge.")
_MODULE = "__mirrored_module__"
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__")
# Python makes these itself, or they only describe.
_CLASS_FIELDS = {"__dict__", "__weakref__", "__slots__", "_abc_impl", "__annotations__", "__annotate_func__", "__doc__"}
# In a worker: by an object's `id`, the one that it has in ComfyUI's process.
FIRST_IDS: dict[int, int] = {}


def _first_id(value: object) -> int:
    """A pack's `id`, so that a dict with such keys finds the same entries as in ComfyUI's process."""
    return FIRST_IDS.get(own := id(value), own)


def import_module(name: str, is_relative: bool) -> Any:
    """A module that is not at hand may be one that a pack's code only mentions, so that is no error yet."""
    name = OWN_PACKAGE + name if is_relative else name
    if name in sys.modules or not f"{name}.".startswith(_SERVER_MODULES):
        with contextlib.suppress(Exception):
            return importlib.import_module(name)
    return Unavailable(f"the module {name}")


def find(module: str, name: str, is_relative: bool) -> Any:
    found = import_module(module, is_relative)
    return found if type(found) is Unavailable else operator.attrgetter(name)(found)


def module_recipe(name: str) -> Recipe:
    return import_module, (name.removeprefix(OWN_PACKAGE), is_own(name))


def is_imported_globals(table: dict[str, Any]) -> bool:
    name = table.get("__name__")
    return is_importable(name) and getattr(sys.modules.get(str(name)), "__dict__", None) is table


def is_mirrored_globals(table: dict[str, Any]) -> bool:
    return _MODULE in table


def modules_named(names: set[str], least_parts: int = 1) -> list[str]:
    """Modules such as `comfy.ldm.flux.math`, which code that has these names may reach with no import of its own."""
    found = (name for name in list(sys.modules) if name.count(".") + 1 >= least_parts)
    return [name for name in found if names.issuperset(name.split(".")) and is_importable(name) and not is_own(name)]


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Every name that the code could look up, or take an argument by."""
    nested = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    strings = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(code.co_names).union(
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], strings, *nested
    )


def _imports_in(code: types.CodeType, package: str | None) -> Iterator[str]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and level.argval <= (package or "").count(".") + bool(package):
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            yield from (name, *(f"{name}.{each}" for each in names.argval or ()))
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _imports_in(each, package)


def _function(code: types.CodeType, table: Any, cells: Any, imported: Any) -> Any:
    return types.FunctionType(code, table if isinstance(table, dict) else vars(table), closure=cells)


class Function(Kind):
    order = 0

    def __init__(self, namespaces: "Namespace") -> None:
        self._namespaces = namespaces

    def recipe(self, value: Any) -> Recipe:
        table, code = value.__globals__, value.__code__
        if is_imported_globals(table):
            return _function, (code, sys.modules[table["__name__"]], value.__closure__, ())
        self._namespaces.add(table, names_in(code))
        # The pack's modules that it imports as it runs, which the worker then finds in `sys.modules`.
        names = (name for name in _imports_in(code, table.get("__package__")) if name in sys.modules)
        inside = tuple(sys.modules[name] for name in names if not is_importable(name))
        return _function, (code, table, value.__closure__, inside)

    def read(self, value: Any) -> Mapping[Any, Any]:
        return {name: getattr(value, name) for name in _FUNCTION_FIELDS} | vars(value)

    def write(self, value: Any, key: Any, item: Any) -> None:
        if key in _FUNCTION_FIELDS:
            setattr(value, key, item)
        else:
            put(vars(value), key, item)


def new_namespace(name: str, package: str | None, file: str | None) -> dict[str, Any]:
    module, built_in = types.ModuleType(name), vars(builtins) | {"id": _first_id}
    vars(module).update({_MODULE: module, "__package__": package, "__file__": file, "__builtins__": built_in})
    return vars(module)


class Namespace(Kind):
    """A pack's module's globals. Only those are sent whose names occur in some function that was sent."""

    order = 0

    def __init__(self) -> None:
        self.names: set[str] = set()
        # By `id`. The heap drops those that nothing uses.
        self.tables: dict[int, dict[str, Any]] = {}

    def add(self, table: dict[str, Any], names: frozenset[str] = frozenset()) -> None:
        self.tables[id(table)] = table
        self.names |= {name for name in names if not name.startswith("__")}

    def recipe(self, value: Any) -> Recipe:
        return new_namespace, (str(value.get("__name__")), value.get("__package__"), value.get("__file__"))

    def read(self, value: Any) -> Mapping[Any, Any]:
        is_copy = is_mirrored_globals(value)
        return {name: item for name, item in value.items() if (name[:2] != "__" if is_copy else name in self.names)}

    def write(self, value: Any, key: Any, item: Any) -> None:
        put(value, key, item)


def _module(table: dict[str, Any]) -> Any:
    sys.modules[table["__name__"]] = table[_MODULE]
    return table[_MODULE]


class Module(Kind):
    def __init__(self, namespaces: Namespace) -> None:
        self._namespaces = namespaces

    def recipe(self, value: Any) -> Recipe:
        self._namespaces.add(vars(value))
        return _module, (vars(value),)


def _class(meta: type, name: str, qualified: str, bases: tuple[type, ...], body: tuple[tuple[str, Any], ...]) -> type:
    def fill(namespace: dict[str, Any]) -> None:
        for key, item in (("__qualname__", qualified), *body):
            namespace[key] = item

    return types.new_class(name, bases, {"metaclass": meta}, fill)


class Class(Kind):
    order = 1

    def recipe(self, value: Any) -> Recipe:
        body = [("__module__", value.__module__)]
        if (slots := vars(value).get("__slots__")) is not None:
            body.append(("__slots__", (slots,) if isinstance(slots, str) else tuple(slots)))
        if issubclass(value, enum.Enum):
            body += [(name, member.value) for name, member in value.__members__.items()]
        return _class, (type(value), value.__name__, value.__qualname__, value.__bases__, tuple(body))

    def read(self, value: Any) -> Mapping[Any, Any]:
        own = vars(value).items()
        if issubclass(value, enum.Enum):
            methods = types.FunctionType | classmethod | staticmethod | property
            return {name: item for name, item in own if isinstance(item, methods) and name[0] != "_"}
        made = types.MemberDescriptorType
        return {name: item for name, item in own if name not in _CLASS_FIELDS and type(item) is not made}

    def write(self, value: Any, key: Any, item: Any) -> None:
        if item is Absent:
            type.__delattr__(value, key)
        else:
            type.__setattr__(value, key, item)
