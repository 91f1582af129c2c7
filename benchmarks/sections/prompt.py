"""What people time: a whole prompt from Queue to the saved file, a batch of variations, and an upscale."""

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from .. import slow_link
from ..checkout import find_comfyui
from ..comfyui.server import Graph, Server
from ..comfyui.stock import comfyui_flags
from ..contenders import Contender, Independent, Step
from ..figures import Figure, difference, figure, timed
from ..turns import time_steps, turns
from ..workloads import TEXT_WIDTH, WORKLOADS, Workload

_PARTS = ("the text encoder", "sampling", "the VAE")
# Stock's sampling is given this many times its VAE's time: 85% to 10%.
_SAMPLING_TO_VAE = 8.5
_MOST_STEPS = 50
_VARIATIONS, _VARIATION_STEPS = 8, 2


@dataclass(frozen=True)
class PromptWorkload:
    model: Workload
    # The width of Wan's VAE, which is 96 in its files; and the layers and the hidden width of its text encoder.
    vae_width: int
    encoder: tuple[int, int]
    # The frames, rows and columns that are upscaled, and the upscale model's convolutions.
    upscaled: tuple[int, int, int]
    upscaler_layers: int

    def __str__(self) -> str:
        return f"{self.model}; upscaling {' x '.join(map(str, self.upscaled))} pixels"


PROMPT_WORKLOADS = {
    "reference": PromptWorkload(replace(WORKLOADS["reference"][0], grid=(1, 32, 48)), 20, (1, 8192), (2, 480, 832), 16),
    "real": PromptWorkload(replace(WORKLOADS["real"][0], grid=(9, 30, 52)), 96, (24, 10240), (33, 480, 832), 16),
    "tiny": PromptWorkload(WORKLOADS["tiny"][0], 8, (1, 16), (2, 16, 16), 1),
}


@dataclass(frozen=True)
class _Prompt:
    """A contender that queues a new graph at each step, and keeps the seconds between its `BenchClock` nodes."""

    server: Server
    graph: Callable[[int], Graph]
    count: int
    parts: list[list[float]]

    def step(self) -> Step:
        path = self.server.folder / "output.pt"
        graph = {**self.graph(len(self.parts)), "output": ("BenchOutput", {"value": ["result", 0], "path": str(path)})}
        self.server.run(graph)
        saved = torch.load(path, weights_only=True)
        self.parts.append([after - before for before, after in itertools.pairwise(saved["times"])])
        return Step(saved["values"], None, 0, self.count)


class _Graphs:
    """For a server with that config's `devices`, or with stock's nodes if it is None."""

    def __init__(self, server: Server, workload: PromptWorkload, config: dict[str, Any] | None) -> None:
        self._server, self._workload, self.steps = server, workload, 1
        self._config = {"config": ("ParallelDiTConfig", config)} if config else {}

    def _node(self, stock: str, ours: str, **inputs: Any) -> tuple[str, dict[str, Any]]:
        return (ours, inputs | {"config": ["config", 0]}) if self._config else (stock, inputs)

    def contender(self, graph: Callable[[int], Graph], count: int = 1) -> _Prompt:
        (prompt := _Prompt(self._server, lambda number: {**self._config, **graph(number)}, count, [])).step()
        return prompt

    def _model(self) -> Graph:
        model = self._workload.model
        shapes = {"text": [model.text_tokens, TEXT_WIDTH], "latents": [list(model.inputs()[0].shape)]}
        loader = self._node("UNETLoader", "ParallelDiTLoader", unet_name="model.safetensors", weight_dtype="default")
        return {"model": loader, "inputs": ("BenchInputs", {"shapes": json.dumps(shapes)})}

    def whole(self, number: int) -> Graph:
        (layers, hidden), text = self._workload.encoder, ["encoded", 0]
        sampling = {"seed": number, "steps": self.steps, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
        links = {"model": ["model", 0], "positive": text, "negative": text, "latent_image": ["inputs", 1]}
        return {
            **self._model(),
            "clip": ("BenchTextEncoder", {"layers": layers, "hidden": hidden}),
            "vae": self._node("VAELoader", "ParallelDiTVAELoader", vae_name="vae.safetensors"),
            "words": ("BenchAfter", {"value": "a brown fox " * (number + 1), "after": ["inputs", 1]}),
            "text": ("CLIPTextEncode", {"clip": ["clip", 0], "text": ["words", 0]}),
            "encoded": ("BenchClock", {"value": ["text", 0]}),
            "sampler": ("KSampler", links | sampling | {"denoise": 1}),
            "sampled": ("BenchClock", {"value": ["sampler", 0]}),
            "result": ("VAEDecode", {"samples": ["sampled", 0], "vae": ["vae", 0]}),
            "saved": ("SaveImage", {"images": ["result", 0], "filename_prefix": "bench"}),
        }

    def variations(self, count: int, number: int) -> Graph:
        links = {name: [name, 0] for name in ("noise", "guider", "sampler", "sigmas")} | {"latent_image": ["inputs", 1]}
        schedule = {"model": ["model", 0], "scheduler": "simple", "steps": _VARIATION_STEPS, "denoise": 1}
        return {
            **self._model(),
            "noise": ("RandomNoise", {"noise_seed": number}),
            "guider": ("BasicGuider", {"model": ["model", 0], "conditioning": ["inputs", 0]}),
            "sampler": ("KSamplerSelect", {"sampler_name": "euler"}),
            "sigmas": ("BasicScheduler", schedule),
            "result": ("ParallelDiTSamplerAdvanced", links | {"variations": count if number else 2}),
        }

    def upscale(self, number: int) -> Graph:
        links = {"upscale_model": ["upscaler", 0], "image": ["pictures", 0]}
        return {
            "upscaler": ("UpscaleModelLoader", {"model_name": "upscaler.safetensors"}),
            "pictures": ("BenchPictures", {"shape": json.dumps(self._workload.upscaled)}),
            "result": self._node("ImageUpscaleWithModel", "ParallelDiTImageUpscale", **links),
        }


def measure_prompt(workload: PromptWorkload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    if find_comfyui() is None or len(devices) < 2:
        return {"job": str(workload), "figures": [], "absent": ["two devices and a ComfyUI checkout"]}
    path, two, absent = workload.model.write_model(folder / "prompt.safetensors"), devices[:2], list[str]()
    arguments = asdict(workload), two, rounds, str(path)
    figures = slow_link.on_gpus_or_slow_link(two[0], absent, whole_prompts, *arguments)
    with contextlib.ExitStack() as stack:
        start = functools.partial(_start, stack, workload, path, two[0])
        figures += _upscale(start(()), ours := start(two), rounds)
        figures.append(_variations([start((device,)) for device in two], ours, rounds))
    return {"job": str(workload), "figures": figures, "absent": absent}


def _start(stack: contextlib.ExitStack, workload: PromptWorkload, path: Path, first: str, on: Sequence[str]) -> _Graphs:
    """With no device, stock's nodes run on the `first`."""
    own, comfyui = path.parent / f"server-{time.monotonic_ns()}", find_comfyui()
    assert comfyui is not None
    server = Server(comfyui, own, comfyui_flags(workload.model.dtype, first))
    stack.callback(server.close)
    (own / "models" / "diffusion_models" / "model.safetensors").hardlink_to(path)
    width = workload.vae_width
    shapes = {"decoder.middle.0.residual.0.gamma": [4 * width, 1, 1, 1], "decoder.head.0.gamma": [width, 1, 1, 1]}
    shapes |= {"decoder.head.2.weight": [3, width, 3, 3, 3], "encoder.conv1.weight": [width, 3, 3, 3, 3]}
    files = {"vae": ("BenchWriteVae", {"name": "vae.safetensors", "shapes": json.dumps(shapes)})}
    server.run(files | {"upscaler": ("BenchWriteUpscaler", {"layers": workload.upscaler_layers})})
    names = "cpu" if first == "cpu" else ",".join(each.removeprefix("cuda:") for each in on)
    return _Graphs(server, workload, {"devices": names, "ulysses_degree": int(len(on) == 1)} if on else None)


def whole_prompts(fields: dict[str, Any], two: Sequence[str], rounds: int, file: str) -> list[Figure]:
    workload, sides = PromptWorkload(Workload(**fields.pop("model")), **fields), {"stock": (), "ours": two}
    with contextlib.ExitStack() as stack:
        stock, ours = (_start(stack, workload, Path(file), two[0], each) for each in sides.values())
        figures = _whole_prompt(stock, ours, rounds)
    seconds = {name: list[float]() for name in sides}
    for name in turns(sides, rounds, "the first prompt"):
        with contextlib.ExitStack() as stack:
            graphs = _start(stack, workload, Path(file), two[0], sides[name])
            graphs.steps, started = ours.steps, time.perf_counter()
            graphs.contender(graphs.whole)
            seconds[name].append(time.perf_counter() - started)
    return [
        *figures,
        timed("the first prompt after a start: speed / stock's", seconds["stock"], seconds["ours"], at_least=1.4),
    ]


def _whole_prompt(stock: _Graphs, ours: _Graphs, rounds: int) -> list[Figure]:
    prompts = {"stock": stock.contender(stock.whole), "ours": ours.contender(ours.whole)}
    stock.steps = ours.steps = 2
    for each in prompts.values():
        each.step()
    _, sampling, vae = prompts["stock"].parts[-1]
    stock.steps = ours.steps = min(_MOST_STEPS, max(1, round(_SAMPLING_TO_VAE * vae / (sampling / 2))))
    seconds, last = time_steps(prompts, rounds, "a whole prompt")
    title = f"a prompt of {ours.steps} steps: speed / stock's"
    figures = [timed(title, seconds["stock"], seconds["ours"], at_least=1.85)]
    for at, part in enumerate(_PARTS):
        theirs, own = ([each[at] for each in prompt.parts[-rounds:]] for prompt in prompts.values())
        figures.append(timed(f"    {part}: speed / stock's", theirs, own))
        figures.append(timed("        its share of stock's time", theirs, seconds["stock"]))
    return [*figures, _apart(last)]


def _upscale(stock: _Graphs, ours: _Graphs, rounds: int) -> list[Figure]:
    prompts = {"stock": stock.contender(stock.upscale), "ours": ours.contender(ours.upscale)}
    seconds, last = time_steps(prompts, rounds, "upscaling")
    return [timed("upscaling: speed / stock's", seconds["stock"], seconds["ours"], at_least=1.75), _apart(last)]


def _variations(singles: list[_Graphs], ours: _Graphs, rounds: int) -> Figure:
    def prompt(graphs: _Graphs, count: int) -> Contender:
        return graphs.contender(lambda number: graphs.variations(count, number), count)

    limit = Independent([prompt(each, _VARIATIONS // 2) for each in singles])
    seconds = time_steps({"limit": limit, "ours": prompt(ours, _VARIATIONS)}, rounds, "variations")[0]
    return timed(f"{_VARIATIONS} variations: speed / limit", seconds["limit"], seconds["ours"], at_least=0.97)


def _apart(last: dict[str, Step]) -> Figure:
    return figure("    difference, in millionths", 1e6 * difference(last["ours"].output, last["stock"].output), 100)
