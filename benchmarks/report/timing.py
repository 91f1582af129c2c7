"""Stock against ours on one model, in a real server."""

import itertools
import json
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ...dist_backend.errors import ParallelDiTError
from ..comfyui.server import Server
from .models import QUANTISATIONS, Model, Vae

_FILE = "model.safetensors"
# The first two steps are not counted: they load the model, and choose its kernels.
_STEPS = 5
_SHAPES = ("text", "latents", "pooled")


@dataclass(frozen=True)
class Row:
    run: str
    seconds: float
    # What `ratio` compares with: stock's time, or a whole step's divided by the number of workers.
    against: str = ""
    ratio: float | None = None
    at_most: float | None = None
    detail: str = ""


def runs(devices: tuple[str, ...]) -> dict[str, tuple[dict[str, Any] | None, float | None]]:
    """For each run's name: the config node's inputs (None for stock), and the target for its time over stock's."""
    on_cpu = devices[0] == "cpu"
    one = {"devices": "cpu" if on_cpu else devices[0], "ulysses_degree": 1}
    found: dict[str, Any] = {"stock": (None, None), "one worker": (one, 1.02)}
    if len(devices) > 1 and not on_cpu:
        found[f"{len(devices)} workers"] = {"devices": ",".join(devices)}, None
    return found


class Timing:
    def __init__(self, running: Callable[[], Server], model: Model | Vae) -> None:
        """Writes the model's files, in place of the last one's. `running` starts a server if the last has ended."""
        self._running, self._model, self._stock = running, model, dict[str, Any]()
        self._server = server = running()
        self.call_path = server.folder / "call.pt"
        self._unload()
        for path in (self.call_path, *server.folder.glob(f"models/*/{_FILE}")):
            path.unlink(missing_ok=True)
        if isinstance(model, Vae):
            server.run({"write": ("BenchWriteVae", {"name": _FILE, "shapes": json.dumps(model.shapes)})})
        else:
            description = json.dumps(asdict(model) | {"quantisation": QUANTISATIONS.get(model.format)})
            server.run({"write": ("BenchWriteModel", {"name": _FILE, "description": description})})

    def run(self, name: str, config: dict[str, Any] | None, at_most: float | None) -> Row:
        self._server = self._running()
        path, is_vae = self._server.folder / "output.pt", isinstance(self._model, Vae)
        graph = self._graph(config) | {"output": ("BenchOutput", {"value": ["result", 0], "path": str(path)})}
        # A VAE's first run loads it.
        for _ in range(1 + is_vae):
            self._server.run(graph)
        kernels = {each for worker in self._workers() for each in worker["kernels"] or () if config and not is_vae}
        self._unload()
        result = torch.load(path, weights_only=True)
        spans = [after - before for before, after in itertools.pairwise(result["times"])]
        seconds = spans[0] if is_vae else statistics.median(spans[2:-1])
        details = [f"first step after {spans[0]:.1f} s"] * (not is_vae) + sorted(kernels)
        if config is None:
            self._stock = result | {"seconds": seconds}
        if config is None or not self._stock:
            return Row(name, seconds, detail=", ".join(details))
        apart = (result["values"] - self._stock["values"]).norm() / self._stock["values"].norm()
        detail = ", ".join([f"{apart:.1e} from stock", *details])
        return Row(name, seconds, "stock", seconds / self._stock["seconds"], at_most, detail)

    def _workers(self) -> list[dict[str, Any]]:
        return self._server.ask("/parallel_dit/status")["workers"]

    def _unload(self) -> None:
        """Unload every model, so that the next run has the whole GPU. The workers keep running."""
        self._server.ask("/free", {"unload_models": True})
        # ComfyUI sleeps through a request that comes while it collects garbage. It always looks again after a prompt.
        self._server.run({"wake": ("PreviewAny", {"source": ""})})
        self._server.wait_for(lambda: not any(worker["weight_bytes"] for worker in self._workers()))

    def _graph(self, config: dict[str, Any] | None) -> dict[str, Any]:
        model, link = self._model, {} if config is None else {"config": ["config", 0]}
        shapes = {"text": (1, 1)} | {name: each for name, each in asdict(model).items() if name in _SHAPES}
        graph: dict[str, Any] = {"inputs": ("BenchInputs", {"shapes": json.dumps(shapes)})}
        graph |= {} if config is None else {"config": ("ParallelDiTConfig", config)}
        if isinstance(model, Vae):
            graph["vae"] = "ParallelDiTVAELoader" if link else "VAELoader", {"vae_name": _FILE} | link
            return graph | {"result": ("VAEDecode", {"vae": ["vae", 0], "samples": ["inputs", 1]})}
        loader = {"unet_name": _FILE, "weight_dtype": "default"} | link
        graph["model"] = "ParallelDiTLoader" if link else "UNETLoader", loader
        graph["lora"] = "LoraLoaderModelOnly", {"model": ["model", 0], "lora_name": _FILE, "strength_model": 1}
        saved = str(self.call_path) if link and not self.call_path.exists() else ""
        graph["timed"] = "BenchTimed", {"model": ["lora" if model.lora_rank else "model", 0], "call_path": saved}
        links = {"model": ["timed", 0], "latent_image": ["inputs", 1]}
        links |= {"positive": ["inputs", 0], "negative": ["inputs", 0]}
        settings = {"seed": 1, "steps": _STEPS, "cfg": 1, "denoise": 1, "sampler_name": "euler", "scheduler": "simple"}
        return graph | {"result": ("KSampler", links | settings)}


def time_shares(
    child: "subprocess.Popen[str]", device: str, timing: Timing, is_video: bool, seconds: float
) -> list[Row]:
    """Time one worker's share of the saved call, in `child`, which runs `share.py`."""
    if not timing.call_path.exists():
        raise ParallelDiTError("The simulated shares need a call saved by the run on one worker, which made none.")
    output = child.communicate(json.dumps([device, str(timing.call_path)]), timeout=seconds)[0]
    if child.returncode:
        raise ParallelDiTError(output[-1500:])
    (_, whole), *shares = json.loads(output.splitlines()[-1]).items()
    at_most = 1.05 if is_video else None
    return [
        Row(f"share of {count}, simulated", each, f"step / {count}", each * int(count) / whole, at_most)
        for count, each in shares
    ]
