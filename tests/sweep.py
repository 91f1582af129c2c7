"""Runs every model class of ComfyUI in parallel beside stock, and writes docs/maintainers/classes.md."""

import collections
import os
import sys
import tempfile

from support.architectures import ARCHITECTURES
from support.cases import TOLERANCE
from support.comfy import FP32, REPOSITORY, Server
from support.sweep import RING_2, ULYSSES_2, ULYSSES_3, way_of

WAYS = {"comfyui": "parallel", "stock": "stock"}
INTRODUCTION = """# Model classes

How each class of ComfyUI 0.33 runs. `python tests/sweep.py` writes this page: it builds each class tiny, with seeded
weights, and samples two steps on the CPU with stock and with Ulysses 2, Ulysses 3 and ring 2.

{parallel} of the {count} image and video classes run in parallel. Five U-Nets stand for all of those, which are
shared out by batch rows.

- **Gathers** is how often the median block needs all the tokens on every worker. On four workers,
  one costs as much as an attention's exchange. A tiny model can gather where a real one would not.
- **Distance** is the largest relative distance from stock in any of those runs. The limit is 1e-4.

| Class | Makes | Way | Gathers | For | Distance |
|---|---|---|---|---|---|
"""


def row(name, results):
    engine = next((way for _, way in results if way["engine"] == "comfyui"), {})
    gathers = engine.get("gathers_in_a_block", "")
    reasons = ", ".join(f"`{each.split('::')[-1].split('.')[0]}`" for each in engine["gathered_for"]) if gathers else ""
    cells = f"`{name}`", ARCHITECTURES[name].kind, WAYS[results[0][1]["engine"]], gathers, reasons
    return f"| {' | '.join(map(str, cells))} | {max(found for found, _ in results):.0e} |\n"


def main():
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    results = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Server(folder, *FP32, gpus=4) as server:
        for configs in ((ULYSSES_2, RING_2), (ULYSSES_3,)):
            for name in ARCHITECTURES:
                results[name] += (found := [way_of(server, name, config) for config in configs])
                print(name, *(f"{way['engine']} {distance:.0e}" for distance, way in found), sep=", ", flush=True)
    pictures = [name for name, each in ARCHITECTURES.items() if each.kind in ("image", "video")]
    parallel = sum(all(way["engine"] != "stock" for _, way in results[name]) for name in pictures)
    rows = "".join(row(name, results[name]) for name in sorted(results, key=str.lower))
    (REPOSITORY / "docs/maintainers/classes.md").write_text(
        INTRODUCTION.format(parallel=parallel, count=len(pictures)) + rows
    )
    return sorted(name for name, found in results.items() if not all(each < TOLERANCE for each, _ in found)) or 0


if __name__ == "__main__":
    sys.exit(main())
