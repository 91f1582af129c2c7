"""Attention broadcast's cache, which reuses an attention's result from an earlier step."""

from collections.abc import Callable
from typing import Any


class AttentionCache:
    """Each attention module's last output, and how many forwards have used it."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, int]] = {}

    def get_or_compute(self, name: str, most_uses: float, keep: bool, compute: Callable[[], Any]) -> Any:
        out, uses = self._kept.pop(name, (None, 0))
        if out is None or uses >= most_uses:
            del out
            out, uses = compute(), 0
        if keep:
            self._kept[name] = out, uses + 1
        return out
