"""Runs a command on virtual GPUs: `python tests/on_virtual_gpus.py --gpus 4 parallel-dit doctor`."""

import argparse
import os
import subprocess
import sys
import tempfile

from support.virtual_gpu.build import unavailable
from support.virtual_gpu.machine import GB, VirtualGpus

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=2, choices=range(1, 9))
    parser.add_argument("--gb", type=float, default=24, help="each GPU's memory")
    parser.add_argument("--capability", type=int, default=86, help="86 stands for 8.6")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if reason := unavailable():
        sys.exit(f"Cannot run it: {reason}.")
    with tempfile.TemporaryDirectory() as folder:
        gpus = VirtualGpus(folder, arguments.gpus, arguments.capability)
        gpus.resize([arguments.gb * GB] * arguments.gpus)
        sys.exit(subprocess.call(arguments.command, env=os.environ | gpus.environment))
