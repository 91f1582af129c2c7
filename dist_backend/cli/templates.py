"""`parallel-dit templates`: which way each of ComfyUI's workflow templates runs, and why."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

from ...nodes.workflows.coverage import Verdict, verdicts
from .table import print_table


def run(arguments: argparse.Namespace) -> int:
    found = verdicts(arguments.folder)
    total = sum(each.usage for each in found) or 1
    width = max((len(each.name) for each in found), default=0)
    for each in found:
        if each.reasons or not arguments.unsupported:
            print(f"{each.name:{width}}  {each.usage / total:6.2%}  {_describe(each)}")

    def share(some: Sequence[Verdict]) -> str:
        return f"{sum(each.usage for each in some) / total:.1%}"

    groups = {
        "parallel": [each for each in found if not each.reasons and not each.inferred],
        "parallel, inferred": [each for each in found if each.inferred],
        "stock": [each for each in found if each.reasons],
    }
    rows = [(name, str(len(some)), share(some), "") for name, some in groups.items()]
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
    return f"yes{', inferred' * verdict.inferred}: {', '.join(verdict.models)} ({', '.join(verdict.formats)})"
