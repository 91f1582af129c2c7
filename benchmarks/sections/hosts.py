"""A pool on two hosts against a local one, on links of the same speed."""

import contextlib
import os
import secrets
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...dist_backend.planning.config import CACHE_VARIABLE, ParallelConfig
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool, plan_for
from ...dist_backend.utils.envs import POOLS_VARIABLE, SECRET_VARIABLE
from .. import slow_link
from ..contenders import Ours
from ..figures import Figure, difference, figure, timed
from ..turns import time_steps
from ..two_hosts import TwoHosts
from ..workloads import Workload

# Loopback's 400 Mbit/s are for both directions together.
_EACH_WAY = "200mbit"


def measure_hosts(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    if devices[0] != "cpu" or not slow_link.is_available():
        return {"job": str(workload), "figures": [], "absent": ["CPU workers, and network namespaces for the hosts"]}
    figures = slow_link.on_slow_link(compare, asdict(workload), rounds, str(folder))
    return {"job": str(workload), "figures": figures, "absent": []}


def compare(fields: dict[str, Any], rounds: int, root: str) -> list[Figure]:
    workload, folders = Workload(**fields), [Path(root, name) for name in ("first host", "second host")]
    path = workload.write_model(Path(root, "hosts.safetensors"))
    for folder in folders:
        shutil.copytree(model := workload.folder_of(path), folder / model.name, copy_function=os.link)
    os.environ |= {SECRET_VARIABLE: secrets.token_hex(), CACHE_VARIABLE: root}
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(TwoHosts(folders, True, {}, _EACH_WAY))
        os.environ[POOLS_VARIABLE] = f"bench={hosts.address}"
        hosts.wait("bench")
        config = ParallelConfig(ulysses_degree=1, ring_degree=2, share_by_speed=False, pool="bench")
        plans = {"local": Plan(("cpu",) * 2, ring=2, by_speed=False), "hosts": plan_for(config)}
        contenders = {name: Ours(stack.enter_context(Pool()), plan, workload, path) for name, plan in plans.items()}
        for each in contenders.values():
            each.step()
        seconds, last = time_steps(contenders, rounds, "two hosts")
    apart = difference(last["hosts"].output, last["local"].output)
    return [
        timed("ring on two hosts: speed / the local pool's", seconds["local"], seconds["hosts"], at_least=0.9),
        figure("largest difference between them, in millionths", apart * 1e6),
    ]
