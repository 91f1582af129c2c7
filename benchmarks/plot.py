"""The picture of the reference step's speeds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .sections.speed import CACHE_DIT, LIMIT, PLANNED, ULYSSES, YUNCHANG

_COLOURS = {PLANNED: "#1f6fb2", ULYSSES: "#1f6fb2", CACHE_DIT: "#e08a3c", YUNCHANG: "#e0b83c"}


def write_plot(results: Mapping[str, Any], path: Path) -> None:
    on_cpu = results["devices"][0] == "cpu"
    rows = results.get("speed", {}).get("rows", {})
    panels = {
        "Loopback" if on_cpu else "All GPUs": {
            name: row["speed_up"] / rows[LIMIT]["speed_up"] for name, row in rows.items() if LIMIT in rows
        },
        "400 Mbit/s link" if on_cpu else "Two GPUs": results.get("link", {}).get("to_limit", {}),
    }
    panels = {title: bars for title, bars in panels.items() if bars}
    picture = Figure(figsize=(4 * max(1, len(panels)), 2.2), layout="constrained")
    picture.supxlabel(f"Speed to that of independent {'CPU cores' if on_cpu else 'GPUs'}, measured", fontsize="medium")
    for at, (title, bars) in enumerate(panels.items(), 1):
        axes, names = picture.add_subplot(1, len(panels), at, title=title), [name for name in _COLOURS if name in bars]
        drawn = axes.barh(names, [bars[name] for name in names], color=[_COLOURS[name] for name in names])
        axes.bar_label(drawn, fmt="%.2f", padding=3)
        axes.set_xlim(0, 1.15 * max(each for panel in panels.values() for each in panel.values()))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=110)
