"""Whole prompts in real servers: this checkout against another one of the pack, such as the last release."""

import contextlib
from pathlib import Path
from typing import Any

from ..comfyui.server import BASELINE, copy_pack
from ..contenders import Contender, Independent, NotInstalled, start_rival
from ..figures import timed
from ..turns import time_steps
from ..workloads import Workload


def measure_baseline(
    workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path, checkout: Path | None
) -> dict[str, Any]:
    section: dict[str, Any] = {"job": str(workload), "figures": [], "absent": []}
    if checkout is None or len(devices) < 2:
        return section | {"absent": ["two devices and --baseline"]}
    copy_pack(checkout, folder / BASELINE)
    path = workload.write_model(folder / "baseline.safetensors")
    with contextlib.ExitStack() as stack:

        def start(arguments: str, device: str = devices[0]) -> Contender:
            return start_rival(stack, f"comfyui.prompts {arguments}", (device,), workload, path)

        try:
            limit = Independent([start("0", device) for device in devices[:2]])
        except NotInstalled:
            return section | {"absent": ["a ComfyUI checkout"]}
        seconds = time_steps({"ours": start("2"), BASELINE: start(f"2 {BASELINE}"), "limit": limit}, rounds, "prompts")[
            0
        ]
    section["figures"] = [
        timed("a prompt on two workers: speed / the baseline's", seconds[BASELINE], seconds["ours"], at_least=0.98),
        timed("    its speed / two stock servers'", seconds["limit"], seconds["ours"], at_least=0.95),
    ]
    return section
