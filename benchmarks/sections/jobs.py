"""Common jobs in real servers, on the slow link: a queue, a U-Net, a ControlNet, Flux and a patched MiniMax H3."""

import contextlib
import functools
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .. import half_speed, slow_link
from ..checkout import find_comfyui
from ..comfyui.server import Graph, Server
from ..comfyui.stock import comfyui_flags
from ..contenders import Contender, Independent, Step
from ..figures import Figure, difference, figure, timed
from ..report.models import MODELS, Model
from ..turns import time_steps, turns
from ..workloads import TEXT_WIDTH, WORKLOADS, Workload

_PICTURES = 8
# Stable Diffusion's, at its real widths, and cut to two levels.
_UNET = {
    "image_size": 32,
    "use_spatial_transformer": True,
    "legacy": False,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "context_dim": 768,
    "num_res_blocks": [1, 1],
    "channel_mult": [1, 2],
    "transformer_depth": [1, 1],
    "transformer_depth_output": [1, 1, 1, 1],
    "transformer_depth_middle": 1,
}


@dataclass(frozen=True)
class JobWorkload:
    picture: Workload
    steps: int
    # The sides of the latents: the U-Net's and Flux's. And the frames and the side of MiniMax H3's.
    unet_side: int
    flux_side: int | None
    minimax_latent: tuple[int, int] | None

    def __str__(self) -> str:
        return f"{self.picture}; {self.steps} steps; the U-Net's latent is {self.unet_side} square"


JOB_WORKLOADS = {
    "reference": JobWorkload(replace(WORKLOADS["reference"][0], grid=(1, 16, 32), text_tokens=64), 4, 64, 64, (8, 32)),
    "real": JobWorkload(replace(WORKLOADS["real"][0], grid=(1, 64, 64)), 20, 128, 128, (17, 60)),
    "tiny": JobWorkload(WORKLOADS["tiny"][0], 2, 8, None, None),
}


@dataclass
class _Prompts:
    """A contender that queues `count` prompts at each step, which differ in their seeds."""

    server: Server
    # It has the nodes "model" and "inputs", and may have "control".
    graph: Graph
    settings: dict[str, Any]
    count: int = 1
    seeds: "itertools.count[int]" = field(default_factory=itertools.count)

    def step(self) -> Step:
        path, texts = self.server.folder / "output.pt", ["control" if "control" in self.graph else "inputs", 0]
        model = ["patched" if "patched" in self.graph else "model", 0]
        links = {"model": model, "positive": texts, "negative": texts, "latent_image": ["inputs", 1]}
        settings = links | {"sampler_name": "euler", "scheduler": "simple", "denoise": 1} | self.settings
        graph = {**self.graph, "output": ("BenchOutput", {"value": ["sampler", 0], "path": str(path)})}
        samplers = ({"sampler": ("KSampler", settings | {"seed": next(self.seeds)})} for _ in range(self.count))
        for number in [self.server.queue(graph | each) for each in samplers]:
            self.server.finish(number)
        return Step(torch.load(path, weights_only=True)["values"], None, 0, self.count)


@dataclass(frozen=True)
class _SumOfSpeeds:
    """Contenders that each go at their own pace. It notes how many steps they make together in a second."""

    each: Sequence[Contender]
    speeds: list[float] = field(default_factory=list)

    def step(self) -> Step:
        def speed(contender: Contender) -> float:
            started = time.perf_counter()
            return contender.step().count / (time.perf_counter() - started)

        with ThreadPoolExecutor(len(self.each)) as threads:
            self.speeds.append(sum(threads.map(speed, self.each)))
        return Step(torch.zeros(1), None, 0, 1)


def measure_jobs(workload: JobWorkload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    if find_comfyui() is None or len(devices) < 2:
        return {"job": str(workload), "figures": [], "absent": ["two devices and a ComfyUI checkout"]}
    absent, arguments = list[str](), (asdict(workload), devices[:2], rounds, str(folder))
    figures = slow_link.on_gpus_or_slow_link(devices[0], absent, compare, *arguments)
    return {"job": str(workload), "figures": figures, "absent": absent}


def compare(fields: dict[str, Any], two: Sequence[str], rounds: int, folder: str) -> list[Figure]:
    workload, comfyui = JobWorkload(Workload(**fields.pop("picture")), **fields), find_comfyui()
    assert comfyui is not None
    with contextlib.ExitStack() as stack:

        def start(*flags: str) -> Server:
            flags = (*comfyui_flags(workload.picture.dtype, two[0]), *flags)
            return stack.enter_context(contextlib.closing(Server(comfyui, Path(tempfile.mkdtemp(dir=folder)), flags)))

        stock = [start(*["--cuda-device", each[5:]] * (each != "cpu")) for each in two]
        jobs = _Jobs(workload, stock, start(), "cpu" if two[0] == "cpu" else ",".join(each[5:] for each in two), rounds)
        return [*jobs.unet(), *jobs.flux(), *jobs.minimax(), *jobs.queue()]


@dataclass(frozen=True)
class _Jobs:
    workload: JobWorkload
    stock: Sequence[Server]
    ours: Server
    devices: str
    rounds: int

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        paths = (each.folder / "models" / "diffusion_models" / name for each in (self.ours, *self.stock))
        write(first := next(paths))
        for each in paths:
            each.hardlink_to(first)

    def _write_seeded(self, name: str, model: Model) -> None:
        description = json.dumps(asdict(model) | {"quantisation": None, "lora_rank": 0})
        graph = {"file": ("BenchWriteModel", {"name": name, "description": description})}
        self._write(name, lambda path: self.ours.run(graph))

    def _prompts(self, server: Server, name: str, shapes: dict[str, Any], more: Graph, **settings: Any) -> _Prompts:
        """After one prompt, which loads the model."""
        loader, config = {"unet_name": name, "weight_dtype": "default"}, {"config": ["config", 0]}
        graph = {
            "config": ("ParallelDiTConfig", {"devices": self.devices}),
            "model": ("ParallelDiTLoader", loader | config) if server is self.ours else ("UNETLoader", loader),
            "inputs": ("BenchCachedInputs", {"shapes": json.dumps(shapes)}),
        }
        (prompts := _Prompts(server, {**graph, **more}, {"steps": self.workload.steps, "cfg": 1} | settings)).step()
        return prompts

    def _against_stock(self, title: str, make: Callable[[Server], _Prompts], at_least: float) -> list[Figure]:
        seconds, last = time_steps({"stock": make(self.stock[0]), "ours": make(self.ours)}, self.rounds, title)
        apart = figure(
            "    difference, in millionths", 1e6 * difference(last["ours"].output, last["stock"].output), 100
        )
        return [
            timed(f"{title}: speed / stock's", seconds["stock"], seconds["ours"], at_least=at_least),
            apart,
            self._waiting(),
        ]

    def _waiting(self) -> Figure:
        run = self.ours.ask("/parallel_dit/status")["last_run"]
        busy, idle = (sum(each[name] for each in run["workers"]) for name in ("compute_seconds", "wait_seconds"))
        detail = f"{run['split']['text']}, {run['seconds_a_step']:.2f} s a step"
        return figure("    share of the last prompt's steps spent waiting", idle / (busy + idle), None, detail)

    def unet(self) -> list[Figure]:
        name, side = "unet.safetensors", self.workload.unet_side
        self._write_seeded(name, Model("SD15", _UNET, "bf16", (77, 768), []))
        shapes, hint = {"text": [77, 768], "latents": [[1, 4, side, side]]}, [1, 8 * side, 8 * side]
        links = {"conditioning": ["inputs", 0], "control_net": ["network", 0], "image": ["hint", 0]}
        control = {
            "network": ("BenchControlNet", {"config": json.dumps(_UNET)}),
            "hint": ("BenchPictures", {"shape": json.dumps(hint)}),
            "control": ("ControlNetApply", links | {"strength": 1}),
        }
        make = functools.partial(self._prompts, name=name, shapes=shapes, cfg=7)
        figures = self._against_stock("a U-Net with CFG", functools.partial(make, more={}), 1.85)
        return figures + self._against_stock("the same with a ControlNet", functools.partial(make, more=control), 1.75)

    def flux(self) -> list[Figure]:
        if not (side := self.workload.flux_side):
            return []
        real = MODELS["flux"]
        assert isinstance(real, Model)
        model = replace(real, config={**real.config, "depth": 1, "depth_single_blocks": 1}, text=(256, real.text[1]))
        return self._second_step("Flux", replace(model, latents=[(1, 16, side, side)]), {}, None)

    def minimax(self) -> list[Figure]:
        if not self.workload.minimax_latent:
            return []
        real, (frames, side) = MODELS["minimax"], self.workload.minimax_latent
        assert isinstance(real, Model)
        config = {**real.config, "num_layers": 1, "token_refiner_num_layers": 0}
        latents = [[*real.latents[0][:2], frames, side, side], [*real.latents[1][:-1], 8]]
        model = replace(real, config=config, text=(16, real.text[1]), latents=latents)
        patch = {"patched": ("BenchBlockPatch", {"model": ["model", 0]})}
        return self._second_step("MiniMax H3 with a patch", model, patch, 0.97)

    def _second_step(self, title: str, model: Model, more: Graph, at_least: float | None) -> list[Figure]:
        """The first block of each kind is run in a slower way, and here that is the whole of the first step."""
        self._write_seeded(name := f"{model.kind}.safetensors", replace(model, format="bf16"))
        shapes = {"text": model.text, "latents": model.latents, "pooled": model.pooled}
        with ThreadPoolExecutor() as threads:
            stock = list(threads.map(lambda each: self._prompts(each, name, shapes, more, steps=2), self.stock))
        sides = {"limit": stock, "ours": [self._prompts(self.ours, name, shapes, more, steps=2)]}
        seconds = {side: list[float]() for side in sides}
        for side in turns(sides, self.rounds, title):
            Independent(sides[side]).step()
            reports = [each.server.ask("/parallel_dit/status")["last_prompt"]["models"][0] for each in sides[side]]
            seconds[side].append(max(each["seconds_a_step"] for each in reports) / len(reports))
        name = f"{title}: a step's speed / two stock servers'"
        return [timed(name, seconds["limit"], seconds["ours"], at_least=at_least), self._waiting()]

    def queue(self) -> list[Figure]:
        name, model, title = "picture.safetensors", self.workload.picture, f"{_PICTURES} queued pictures"
        self._write(name, model.write_model)
        shapes = {"text": [model.text_tokens, TEXT_WIDTH], "latents": [list(model.inputs()[0].shape)]}
        first, second, ours = (self._prompts(each, name, shapes, {}) for each in (*self.stock, self.ours))
        ours.count, first.count, second.count = _PICTURES, _PICTURES // 2, _PICTURES // 2
        seconds = time_steps({"limit": Independent([first, second]), "ours": ours}, self.rounds, title)[0]
        figures = [timed(f"{title}: speed / two stock servers'", seconds["limit"], seconds["ours"], at_least=0.97)]
        if self.devices == "cpu" and half_speed.is_available():
            half_speed.pin([each.pid for each in self.stock])
            half_speed.pin([each["pid"] for each in self.ours.ask("/parallel_dit/status")["workers"]])
            second.count, limit = first.count // 2, _SumOfSpeeds([first, second])
            with half_speed.busy_second_core():
                own = time_steps({"limit": limit, "ours": ours}, self.rounds, title)[0]["ours"]
            title = "    with one at half speed: speed / the sum of theirs"
            figures.append(timed(title, [1 / each for each in limit.speeds], own, at_least=0.93))
        return figures
