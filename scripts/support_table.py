"""Rewrite the table of families in docs/models.md from their records: `python scripts/support_table.py`."""

import re
from pathlib import Path

from comfyui_parallel_dit.dist_backend.models.families import all_families

_HEAD = "| Family | Variants | Besides a prompt, it reads | Stock nodes that may reach inside it |\n|---|---|---|---|\n"


def table() -> str:
    rows = (
        (each.name, each.variants, each.reads, ", ".join(f"`{name}`" for name in each.nodes)) for each in all_families()
    )
    return _HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    path = Path(__file__).resolve().parents[1] / "docs" / "models.md"
    path.write_text(re.sub(r"\| Family \| Variants .*\n(\|.*\n)*", lambda match: table(), path.read_text(), count=1))
