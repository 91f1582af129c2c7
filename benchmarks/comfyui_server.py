"""For `parallel-dit bench`: whole `KSampler` prompts in a real server on loopback.

`comfyui_server.py WORKERS [watched] SETUP`. With 0 workers it uses the stock loader. A watched one is asked for its
status ten times as often as the sidebar asks.
"""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui
from comfyui_parallel_dit.benchmarks.stock_comfyui import comfyui_flags
from comfyui_parallel_dit.dist_backend import system
from comfyui_parallel_dit.dist_backend.bench.rival import ABSENT, Forward, Setup, serve

_STEPS = 3
_HERE = Path(__file__).resolve().parent


def _start(setup: Setup, folder: Path, workers: int) -> Callable[..., Any]:
    """Returns a function that asks the server until it has an answer."""
    if (comfyui := find_comfyui()) is None:
        sys.exit(ABSENT)
    links = {"custom_nodes/pack": _HERE.parent, "custom_nodes/bench.py": _HERE / "comfyui_nodes.py"}
    for name, target in (links | {"models/diffusion_models/model.safetensors": Path(setup.path)}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(folder), "--disable-api-nodes"]
    flags += ["--database-url", "sqlite:///:memory:", *comfyui_flags(setup)]
    if setup.device != "cpu" and not workers:
        flags += ["--cuda-device", setup.device.removeprefix("cuda:")]
    server = subprocess.Popen([sys.executable, "main.py", *flags], cwd=comfyui, preexec_fn=system.die_with_parent)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, body: Any = None) -> Any:
        while server.poll() is None:
            data = body and json.dumps(body).encode()
            with (
                contextlib.suppress(*[OSError] * (body is None)),
                opener.open(f"http://127.0.0.1:{port}{path}", data) as reply,
            ):
                if answer := json.load(reply):
                    return answer
            if "watched" in sys.argv and path.startswith("/history"):
                ask("/parallel_dit/status")
            time.sleep(0.1)
        sys.exit("ComfyUI ended.")

    ask("/system_stats")
    return ask


def load(setup: Setup) -> Forward:
    workers, folder = int(sys.argv[1]), Path(tempfile.mkdtemp(dir=Path(setup.path).parent))
    ask, seeds = _start(setup, folder, workers), itertools.count()
    torch.save(setup.job.inputs()[::2], folder / "inputs.pt")
    loader: dict[str, Any] = {"unet_name": "model.safetensors", "weight_dtype": "default"}
    links = {"model": ["model", 0], "positive": ["inputs", 0], "negative": ["inputs", 0], "latent_image": ["inputs", 1]}

    def forward(*unused: torch.Tensor) -> torch.Tensor:
        # The first prompt only loads the model.
        settings = {"seed": (seed := next(seeds)), "steps": _STEPS if seed else 1, "cfg": 1, "denoise": 1}
        nodes = {
            "config": ("ParallelDiTConfig", {"devices": "cpu" if setup.device == "cpu" else f"0-{workers - 1}"}),
            "model": ("ParallelDiTLoader", loader | {"config": ["config", 0]}) if workers else ("UNETLoader", loader),
            "inputs": ("BenchInputs", {"path": str(folder / "inputs.pt")}),
            "sampler": ("KSampler", links | settings | {"sampler_name": "euler", "scheduler": "simple"}),
            "output": ("BenchOutput", {"latent": ["sampler", 0]}),
        }
        graph = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}
        prompt = ask("/prompt", {"prompt": graph})["prompt_id"]
        if (status := ask(f"/history/{prompt}")[prompt]["status"])["status_str"] != "success":
            sys.exit(f"The prompt failed: {status['messages'][-1]}")
        return torch.zeros(1)

    return forward


if __name__ == "__main__":
    serve(load)
