"""The picture of the reference step's speed-ups."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .sections.speed import CACHE_DIT, LIMIT, RING, ULYSSES

_COLOURS = {LIMIT: "#b0b0b0", ULYSSES: "#1f6fb2", RING: "#6fb1e0", CACHE_DIT: "#e08a3c"}


def write_plot(results: Mapping[str, Any], path: Path) -> None:
    on_cpu = results["devices"][0] == "cpu"
    panels = {
        "Loopback" if on_cpu else "All GPUs": {
            name: row["speed_up"] for name, row in results.get("speed", {}).get("rows", {}).items()
        },
        "400 Mbit/s link" if on_cpu else "Two GPUs": results.get("link", {}).get("speed_ups", {}),
    }
    panels = {title: bars for title, bars in panels.items() if bars}
    picture = Figure(figsize=(4 * max(1, len(panels)), 2.2), layout="constrained")
    picture.supxlabel(f"Speed against one {'CPU core' if on_cpu else 'GPU'}, measured", fontsize="medium")
    for at, (title, bars) in enumerate(panels.items(), 1):
        axes, names = picture.add_subplot(1, len(panels), at, title=title), [name for name in _COLOURS if name in bars]
        drawn = axes.barh(names, [bars[name] for name in names], color=[_COLOURS[name] for name in names])
        axes.bar_label(drawn, fmt="%.2f", padding=3)
        axes.set_xlim(0, 1.15 * max(each for panel in panels.values() for each in panel.values()))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=110)
