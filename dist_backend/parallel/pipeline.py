"""A pipeline stage's links to its neighbours."""

from dataclasses import dataclass

from .group import Group


@dataclass(frozen=True)
class Stage:
    number: int
    count: int
    # Groups of two, with this worker's counterpart in the stage before and the one after. The first follows the last.
    before: Group
    after: Group

    @property
    def is_last(self) -> bool:
        return self.number == self.count - 1
