"""What a worker holds in place of an object that cannot be sent. Most are never used, and then they do no harm."""

from typing import Any, NoReturn

_OPERATORS = "call bool len iter next contains getitem setitem delitem enter exit setattr float int index"
# The reasons since this was last cleared. A pack may have caught the error.
REFUSED: list[str] = []


class UnavailableError(Exception):
    pass


class Unavailable:
    def __init__(self, what: str) -> None:
        object.__setattr__(self, "what", what)

    def __getattribute__(self, name: str) -> Any:
        _refuse(self)


def refuse(reason: str) -> NoReturn:
    """Stop a call in a worker, and leave it to stock."""
    REFUSED.append(reason)
    raise UnavailableError(reason)


def refuse_use(what: str) -> NoReturn:
    refuse(f"a patch that uses {what}, which cannot be sent to the workers")


def _refuse(value: Unavailable, *args: Any, **kwargs: Any) -> NoReturn:
    refuse_use(object.__getattribute__(value, "what"))


for _name in _OPERATORS.split():
    setattr(Unavailable, f"__{_name}__", _refuse)
