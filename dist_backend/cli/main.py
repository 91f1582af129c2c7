"""Parsing the command line. Each command's module is imported only when it runs."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import ParallelDiTError
from ..planning.hardware import GPUS
from ..utils.envs import DEFAULT_PORT
from ..utils.limits import MAX_WORKERS
from .cards import gpu_name
from .generate_flags import add_flags
from .parsing import Default, Parser, count, whole_number

# The benchmarks, in the order that they run.
SECTIONS = (
    "speed",
    "link",
    "prompt",
    "jobs",
    "baseline",
    "engine",
    "hosts",
    "overheads",
    "lossy",
    "loading",
    "weights",
    "parts",
    "planner",
    "unequal",
    "scale",
    "vae",
    "memory",
)


def _parser() -> Parser:
    parser = Parser(prog="parallel-dit", description="One picture or video on several GPUs at once.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, devices: str | None) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary)
        if devices:
            each.add_argument("--devices", default=devices, help=f"auto, cpu, or GPU numbers (default: {devices})")
        each.add_argument("--verbose", action="store_true", help="show what the pool and the workers log")
        return each

    demo = command("demo", "Draw the same picture on one worker and on two, and compare them.", "cpu")
    demo.add_argument("--output", type=Path, default=Path("parallel-dit-demo"), help="the folder for the pictures")
    demo.add_argument("--seed", type=int, default=0)
    demo.add_argument("--steps", type=count, default=20)
    summary = "Make a picture or a video with a diffusers pipeline. It takes xDiT's flags."
    add_flags(command("generate", summary, "auto"))
    bench = command("bench", "Measure speed and memory against rivals, stock ComfyUI and the targets.", "auto")
    bench.add_argument("--only", choices=SECTIONS, nargs="+")
    bench.add_argument("--size", choices=("reference", "real", "tiny"), help="default: real on GPUs, else reference")
    bench.add_argument("--rounds", type=count, help="timed steps for each contender (default: 3 to 8, by section)")
    bench.add_argument("--baseline", type=Path, help="another checkout of this pack, for the baseline section")
    bench.add_argument("--json", type=Path, help="also write the figures to this file")
    bench.add_argument("--plot", type=Path, help="draw the speed and link sections' speed-ups in this PNG file")
    plan = command("plan", "Show where a model or a workflow would go on the cards, and what they gain.", "auto")
    plan.add_argument("model", type=Path, help="a workflow, or a model's file, folder or name in ComfyUI")
    plan.add_argument("--comfyui", type=Path, help="ComfyUI's folder, to find a model by name (default: this pack's)")
    plan.add_argument("--width", type=count, default=Default(1024), help="default: the workflow's, or 1024")
    plan.add_argument("--height", type=count, default=Default(1024), help="default: the workflow's, or 1024")
    plan.add_argument("--frames", type=count, default=Default(1), help="default: the workflow's, or 1")
    plan.add_argument("--batch", type=count, default=Default(1), help="rows in a call: 2 for one picture with CFG")
    plan.add_argument("--cards", nargs="+", help="predict on paper for these, such as 4090,3060:12 (with gigabytes)")
    plan.add_argument("--peer-to-peer", action="store_true", help="those cards reach each other directly")
    plan.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on GPUs")
    plan.add_argument("--config", type=Path, help="a config in JSON")
    sizes = whole_number(1, MAX_WORKERS)
    plan.add_argument("--simulate", type=sizes, nargs="+", metavar="GPUS", help="predict for so many GPUs, on paper")
    summary = "the GPU to simulate (default: h100); alone, 2, 4 and 8 of it"
    plan.add_argument("--gpu", type=gpu_name, choices=GPUS, help=summary)
    plan.add_argument("--save-config", type=Path, help="write the config in use to this file")
    doctor = command("doctor", "Check the devices, kernels and links, and say what to change.", "auto")
    doctor.add_argument("--pool", default="", help="a pool of other machines, by its name")
    report = command("report", "Run the GPU tests, time stock against ours, and write what a bug report needs.", "auto")
    report.add_argument("--output", type=Path, default=Path("parallel-dit-report.txt"), help="default: %(default)s")
    report.add_argument("--only", nargs="+", metavar="PART", help="doctor, tests, or models by name (default: all)")
    report.add_argument("--minutes", type=count, default=10, help="it ends within this time (default: %(default)s)")
    report.add_argument("--tiny", action="store_true", help="small models, to try the command itself. It needs no GPU")
    worker = command("worker", "Lend this machine's devices to a pool. torchrun starts it, once for each.", "auto")
    worker.add_argument(
        "--models", type=Path, nargs="+", default=[], help="folders to find models in, besides the hub's cache"
    )
    worker.add_argument("--comfyui", type=Path, help="this machine's ComfyUI, which a client that is ComfyUI needs")
    worker.add_argument("--address", help="this machine's, as the others reach it (default: towards the rendezvous)")
    worker.add_argument(
        "--port", type=whole_number(1, 65535), default=DEFAULT_PORT, help=f"for clients (default: {DEFAULT_PORT})"
    )
    convert = command("convert", "Make saved workflows parallel, or stock again. It takes both formats.", None)
    convert.add_argument(
        "paths", type=Path, nargs="+", metavar="PATH", help="a workflow, a picture or video with one, or a folder"
    )
    convert.add_argument("--overwrite", action="store_true", help="replace an earlier conversion that differs")
    convert.add_argument("--to", choices=("parallel", "stock"), default="parallel", help="default: %(default)s")
    convert.add_argument("--config", metavar="NODE", help="the id of the config node to connect, if there are several")
    where = convert.add_mutually_exclusive_group()
    where.add_argument("--output", type=Path, help="the folder to write to (default: NAME.parallel.json beside each)")
    where.add_argument("--in-place", action="store_true", help="replace the files")
    where.add_argument("--dry-run", action="store_true", help="only say what would happen")
    templates = command("templates", "Say which way each of ComfyUI's workflow templates runs, and why.", None)
    templates.add_argument("--unsupported", action="store_true", help="list only those that run as stock")
    templates.add_argument("--folder", type=Path, help="templates with their index.json (default: the installed ones)")
    templates.add_argument("--json", type=Path, help="also write every verdict to this file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().read(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(format="%(message)s", level=logging.INFO if arguments.verbose else logging.WARNING)
    try:
        return importlib.import_module(f"{__package__}.{arguments.command}").run(arguments)
    except (ParallelDiTError, OSError) as error:
        print(f"parallel-dit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
