"""`parallel-dit doctor`."""

from argparse import Namespace

from ...benchmarks.checkout import find_comfyui
from ..planning.config import ParallelConfig
from ..pool import Pool, plan_for
from ..pool.doctor import run_doctor, versions
from .table import megabytes, print_table


def run(arguments: Namespace) -> int:
    print_table(*versions(find_comfyui()).items())
    plan = plan_for(ParallelConfig(arguments.devices, pool=arguments.pool))
    print(f"\nStarting {len(plan.devices)} worker(s)...", flush=True)
    with Pool() as pool:
        report = run_doctor(pool, plan)
    workers = report["workers"]
    for rank, worker in enumerate(workers):
        free = "" if worker["free_bytes"] is None else f", {megabytes(worker['free_bytes'])} free"
        memory = f"{megabytes(worker['total_bytes'])} of memory{free}"
        print(f"\nRank {rank} ({worker['device']}): {worker['name']}, {memory}")
        for kernel, problem in worker["kernels"].items():
            print(f"  kernel {kernel}: {problem or 'works'}")
    if len(workers) > 1:
        print(f"\nMeasured bandwidth over {workers[0]['backend']} in GB/s, each way at once")
        rows = [["", *(f"to {rank}" for rank in range(len(workers)))]]
        for rank, worker in enumerate(workers):
            speeds = ("-" if speed is None else f"{speed / 1e9:.2f}" for speed in worker["bandwidth"])
            rows.append([f"from {rank}", *speeds])
        print_table(*rows)
    print("\nWhat to change")
    for line in report["advice"] or ["Nothing."]:
        print(f"  {line}")
    return 0
