"""Which of its family's attention modules a forward is in."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from ..families.attention import Processor
from ..families.record import Attention, Family, modules_like


class Site(nn.Module):
    """Stands in for an attention module."""

    def __init__(self, name: str, attention: nn.Module, streams: Attention, whereabouts: "Whereabouts") -> None:
        super().__init__()
        self.name, self.attention, self.streams, self._whereabouts = name, attention, streams, whereabouts
        # Its number, if it is one of the self-attentions over all the split streams.
        self.layer: int | None = None
        vars(attention)["on_ready"] = self.on_ready
        processor: Any = getattr(attention, "processor", None)
        self._run = functools.partial(processor, attention) if isinstance(processor, Processor) else attention.__call__

    def on_ready(self, role: str, tensor: Tensor) -> None:
        self._whereabouts.guide.send_early(self, role, tensor)

    def enter(self) -> None:
        self._whereabouts.site, self._whereabouts.has_attended = self, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._whereabouts.guide.around(self, functools.partial(self._compute, args, kwargs))

    # It has no hooks to look for.
    __call__ = forward

    def _compute(self, args: Any, kwargs: Any) -> Any:
        self.enter()
        out = self._run(*args, **kwargs)
        if not self._whereabouts.has_attended:
            raise RuntimeError(f"{self.name} attended without scaled_dot_product_attention, so it cannot be split.")
        self._whereabouts.site = None
        return out


class Guide(Protocol):
    """How one pass attends."""

    def around(self, site: Site, compute: Callable[[], Any]) -> Any: ...

    def send_early(self, site: Site, role: str, tensor: Tensor) -> None: ...

    def attend(self, site: Site, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor: ...


class Whereabouts:
    """Follows the forward through the family's attention modules.

    An attention call that is missed, or made somewhere undeclared, would silently see only this worker's
    tokens. Either is an error here.
    """

    guide: Guide

    def __init__(self, family: Family, module: nn.Module) -> None:
        self._family = family
        self.site: Site | None = None
        self.has_attended = False
        self.sites: list[Site] = []
        for pattern, streams in family.attention.items():
            for name, child in modules_like(module, pattern).items():
                self.sites.append(site := Site(name, child, streams, self))
                module.set_submodule(name, site)
        own = [site for site in self.sites if {*site.streams.queries} == {*site.streams.keys} == {*family.split}]
        for number, site in enumerate(own):
            site.layer = number

    def begin(self, guide: Guide) -> None:
        self.guide, self.site = guide, None

    def end(self) -> None:
        """The guide may hold a transfer's buffers."""
        vars(self).pop("guide", None)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        if self.site is None:
            raise RuntimeError(f"{self._family.name} attends in a module that its record does not list.")
        self.has_attended = True
        return self.guide.attend(self.site, q, k, v, bias)
