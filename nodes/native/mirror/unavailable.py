"""What a worker holds in place of an object that cannot be sent. Most are never used, and then they do no harm."""

from typing import Any, ClassVar, NoReturn

_OPERATORS = "call bool len iter next contains getitem setitem delitem enter exit setattr float int index"


class UnavailableError(Exception):
    pass


class Unavailable:
    # What was used since this was last cleared. A pack may have caught the error.
    used: ClassVar[list[str]] = []

    def __init__(self, what: str) -> None:
        object.__setattr__(self, "what", what)

    def __getattribute__(self, name: str) -> Any:
        _refuse(self)


def refuse(what: str) -> NoReturn:
    Unavailable.used.append(what)
    raise UnavailableError(what)


def _refuse(value: Unavailable, *args: Any, **kwargs: Any) -> NoReturn:
    refuse(object.__getattribute__(value, "what"))


for _name in _OPERATORS.split():
    setattr(Unavailable, f"__{_name}__", _refuse)
