"""`parallel-dit templates`: which way each of ComfyUI's workflow templates runs, and why."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

from ...nodes.workflows.coverage import Verdict, verdicts
from ...nodes.workflows.forecast import COMFYUI, FAMILY, STOCK
from .table import print_table

_WAYS = {FAMILY: "family engine", COMFYUI: "ComfyUI engine", STOCK: "stock"}


def run(arguments: argparse.Namespace) -> int:
    found = verdicts(arguments.folder)
    total = sum(each.usage for each in found) or 1
    width = max((len(each.name) for each in found), default=0)
    for each in found:
        if each.reasons or not arguments.unsupported:
            print(f"{each.name:{width}}  {each.usage / total:6.2%}  {_describe(each)}")

    def share(some: Sequence[Verdict]) -> str:
        return f"{sum(each.usage for each in some) / total:.1%}"

    groups = [(way, inferred) for inferred in (False, True) for way in (FAMILY, COMFYUI)] + [(STOCK, False)]
    rows = [
        (_WAYS[way] + ", inferred" * inferred, str(len(some)), share(some), "")
        for way, inferred in groups
        for some in [[each for each in found if (each.way, each.inferred) == (way, inferred)]]
    ]
    print()
    print_table(("", "templates", "usage", ""), *rows)
    print("Inferred: ComfyUI 0.33, which the tests run, lacks the model's class, or the file's name does not tell it.")
    parallel = [each for each in found if not each.reasons]
    count = f"{len(parallel)} of {len(found)}"
    print(f"\n{count} templates for local pictures and videos run in parallel: {share(parallel)} of the usage.")
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(each) for each in found], indent=1), encoding="utf-8")
    return 0


def _describe(verdict: Verdict) -> str:
    if verdict.reasons:
        return f"no: as stock. {' '.join(verdict.reasons)}"
    what = ", ".join((*verdict.families, *verdict.beyond_family))
    return f"yes: {_WAYS[verdict.way]}{', inferred' * verdict.inferred}: {what} ({', '.join(verdict.formats)})"
