"""`parallel-dit templates`: which of ComfyUI's workflow templates can run in parallel, and why not."""

import argparse
import json
from dataclasses import asdict

from ...nodes.workflows.coverage import verdicts


def run(arguments: argparse.Namespace) -> int:
    found = verdicts()
    total, supported = sum(each.usage for each in found) or 1, [each for each in found if not each.reasons]
    width = max((len(each.name) for each in found), default=0)
    for each in found:
        if each.reasons or not arguments.unsupported:
            good, bad = f"yes: {', '.join(each.families)} ({', '.join(each.formats)})", f"no: {'; '.join(each.reasons)}"
            print(f"{each.name:{width}}  {each.usage / total:6.2%}  {bad if each.reasons else good}")
    count, share = f"{len(supported)} of {len(found)}", sum(each.usage for each in supported) / total
    print(f"\n{count} templates for local pictures and videos are supported: {share:.1%} of the usage.")
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(each) for each in found], indent=1), encoding="utf-8")
    return 0
