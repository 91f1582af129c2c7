"""Where on the canvas an added node goes."""

from typing import Any

from .graph import Saved

SIZE = (210, 46)
_GAP, _TITLE = 20, 30
# Left, top, width and height.
_Box = tuple[float, float, float, float]


class Canvas:
    def __init__(self, graph: Saved) -> None:
        groups = (each.get("bounding") or () for each in graph.get("groups") or [])
        self._groups, self._taken = [each for each in groups if len(each) == 4], set(map(_box, graph["nodes"]))

    def place_beside(self, node: Saved) -> list[float]:
        """Take the place beside a node that covers least of the others.

        It stays in the node's groups, so that muting or moving a group takes both.
        """
        x, y, width, height = own = _box(node)
        wide, high = SIZE[0], SIZE[1] + _TITLE
        corners = [(x + width + _GAP, y), (x, y + height + _GAP), (x, y - high - _GAP), (x - wide - _GAP, y)]
        boxes = [(*each, wide, high) for each in corners]
        boxes = [box for box in boxes if all(_holds(each, box) == _holds(each, own) for each in self._groups)]
        around = (x - wide - _GAP, y - high - _GAP, width + 2 * (wide + _GAP), height + 2 * (high + _GAP))
        near = [box for box in self._taken if _overlap(box, around)]
        # The last resort overlaps the node, with the same centre, and so is in the same groups.
        on_top = (x + (width - wide) / 2, y + (height - high) / 2, wide, high)
        best = min(boxes or [on_top], key=lambda box: sum(_overlap(box, each) for each in near))
        self._taken.add(best)
        return [best[0], best[1] + _TITLE]


def _pair(saved: Any) -> tuple[float, float]:
    """Old editors saved a pair as an object."""
    first, second, *_ = saved.values() if isinstance(saved, dict) else saved or (0, 0)
    return first or 0, second or 0


def _box(node: Saved) -> _Box:
    (x, y), (width, height) = _pair(node.get("pos")), _pair(node.get("size"))
    width, height = (80, 0) if (node.get("flags") or {}).get("collapsed") else (width, height)
    return x, y - _TITLE, width, height + _TITLE


def _holds(group: Any, box: _Box) -> bool:
    return all(0 <= box[axis] + box[axis + 2] / 2 - group[axis] < group[axis + 2] for axis in (0, 1))


def _overlap(one: _Box, other: _Box) -> float:
    wide = min(one[0] + one[2], other[0] + other[2]) - max(one[0], other[0])
    return wide * max(0, min(one[1] + one[3], other[1] + other[3]) - max(one[1], other[1])) if wide > 0 else 0
