"""The pack's Python interface and its command line as plain data, to compare with what a release had."""

import dataclasses
import importlib
import inspect

PACKAGE = "comfyui_parallel_dit"


def find(path):
    """`path` is `module:name`, with the module given from the package down."""
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"{PACKAGE}.{module}".rstrip(".")), name)


def parameters(function):
    """Each one's name, kind and default. A default that is no plain value is given as "some"."""

    def default(value):
        is_plain = value is None or isinstance(value, bool | int | float | str)
        return [] if value is inspect.Parameter.empty else [value if is_plain else "some"]

    return [
        [each.name, each.kind.name, *default(each.default)] for each in inspect.signature(function).parameters.values()
    ]


def describe(thing):
    """The parameters of a function, or of a class and its public methods. Other public members have None."""
    if not inspect.isclass(thing):
        return {"": parameters(thing)}
    own = [each for each in thing.__mro__ if not each.__module__.startswith(("builtins", "enum", "abc", "contextlib"))]
    found = {name: getattr(thing, name) for each in own for name in vars(each) if not name.startswith("_")}
    members = {name: parameters(each) if inspect.isroutine(each) else None for name, each in found.items()}
    if dataclasses.is_dataclass(thing):
        members |= dict.fromkeys(each.name for each in dataclasses.fields(thing))
    return members | ({"": parameters(thing)} if any("__init__" in vars(each) for each in own) else {})


def flags():
    """For each command, each flag's number of values, default and choices."""
    (commands,) = find("dist_backend.cli.main:_parser")()._subparsers._group_actions
    return {
        command: {
            flag: [action.nargs, str(action.default), list(action.choices or ())]
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }
