"""Which code a worker can import by name. Any other, such as a node pack's, has to be sent to it."""

import functools
import os
import sys
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import folder_paths

# This pack's package, whose name differs from one process to the next.
OWN_PACKAGE = __name__.rsplit(".", 4)[0]
# With Python's own library, what ComfyUI's models compute with.
_STOCK_PACKAGES = ("comfy", "comfy_aimdo", "comfy_kitchen", "einops", "numpy", "torch", "torchvision", "triton")


def search_path() -> list[str]:
    """`sys.path`, less what node packs have added of their own folders."""
    packs = [Path(each).resolve() for each in folder_paths.get_folder_paths("custom_nodes")]
    # ComfyUI later puts its `comfy` folder first, whose `utils` would hide the package of that name.
    entries = map(os.path.realpath, [os.path.dirname(folder_paths.__file__), *sys.path])
    return [each for each in entries if not any(map(Path(each).is_relative_to, packs))]


def is_own(module: str) -> bool:
    return f"{module}.".startswith(f"{OWN_PACKAGE}.")


def is_stock_module(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _STOCK_PACKAGES or package in sys.stdlib_module_names or is_own(module)


def is_pack_code(table: dict[str, Any]) -> bool:
    """Whether the code that has these globals is a node pack's, or of a library that ComfyUI's models do not use."""
    return not is_stock_module(str(table.get("__name__"))) and not _is_in_comfyui(table.get("__file__"))


@functools.cache
def _is_in_comfyui(file: str | None) -> bool:
    """ComfyUI names the modules of its own nodes after their paths."""
    root, path = Path(folder_paths.__file__).resolve().parent, Path(file or "").resolve()
    return path.parent == root or any(each.parent == root and each.name.startswith("comfy") for each in path.parents)


def is_importable(module: str | None) -> bool:
    return isinstance(module, str) and (is_own(module) or _is_on_path(module.partition(".")[0]))


@functools.cache
def _is_on_path(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return True
    spec = getattr(sys.modules.get(package), "__spec__", None)
    if spec is None or not package.isidentifier() or package == "__main__":
        return False
    places = list(spec.submodule_search_locations or [spec.origin or ""])
    return any(os.path.realpath(os.path.dirname(each)) in search_path() for each in places)


def has_importable_name(value: Any) -> bool:
    """Whether a function or class is what a fresh import of its module gives under its name."""
    if not is_importable(module := getattr(value, "__module__", None)) or is_foreign(value):
        return False
    found: Any = sys.modules.get(str(module))
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def home_of(value: Any) -> str | None:
    """The module whose code a function, class or object runs. `functools.wraps` does not hide it."""
    while isinstance(value, MethodType | staticmethod | classmethod | functools.partial | property):
        value = getattr(value, "__func__", None) or getattr(value, "func", None) or getattr(value, "fget", None)
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__")
    return (value if isinstance(value, type) else type(value)).__module__


def is_foreign(value: Any) -> bool:
    """Whether this is a node pack's code. Code that the standard library generates has no module in `sys.modules`."""
    if (home := home_of(value)) in sys.modules and not is_importable(home):
        return True
    return isinstance(value, FunctionType) and "__wrapped__" in vars(value) and is_foreign(vars(value)["__wrapped__"])
