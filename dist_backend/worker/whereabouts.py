"""Which of its family's attention modules a forward is in."""

import functools
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..families.record import Attention, Family


class Whereabouts:
    """Follows the forward through the family's attention modules.

    An attention call that is missed, or made somewhere undeclared, would silently see only this worker's
    tokens. Either is an error here.
    """

    def __init__(self, family: Family, module: nn.Module) -> None:
        self._family = family
        self.reset()
        for pattern, site in family.attention.items():
            for name, child in module.named_modules():
                if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern):
                    child.register_forward_pre_hook(functools.partial(self._enter, site))
                    child.register_forward_hook(functools.partial(self._leave, name))

    def reset(self) -> None:
        self._site: Attention | None = None
        self._called = False

    def site(self) -> Attention:
        if self._site is None:
            raise RuntimeError(f"{self._family.name} attends in a module that its record does not list.")
        self._called = True
        return self._site

    def _enter(self, site: Attention, *unused: Any) -> None:
        self._site, self._called = site, False

    def _leave(self, name: str, *unused: Any) -> None:
        if not self._called:
            raise RuntimeError(f"{name} attended without scaled_dot_product_attention, so it cannot be split.")
        self._site = None
