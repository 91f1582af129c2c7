"""API workflows, built once and run with either loader."""

import re

import pytest

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui

from .cases import CASES

STOCK = None
SAMPLING = {"steps": 3, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple"}


class Workflow:
    """`config` is `STOCK` for `UNETLoader`, or the inputs of `ParallelDiTConfig`; `{}` connects no config."""

    def __init__(self, server, case, config, file=None, weight_dtype="default"):
        self.server, self.config, self.nodes = server, config, {}
        case = CASES[case] if isinstance(case, str) else case
        self.model = self.load(file or case.model, weight_dtype)
        self._case, inputs = case, self.add("TestInputs", name=server.upload(case.inputs()))[0]
        self.positive, self.negative, self.latent = ([inputs, output] for output in range(3))

    def add(self, class_type, **inputs):
        self.nodes[node := str(len(self.nodes) + 1)] = {"class_type": class_type, "inputs": inputs}
        return [node, 0]

    def add_config(self, config):
        return self.add("ParallelDiTConfig", **self.server.config(config))

    def load(self, model, weight_dtype="default"):
        inputs = {"unet_name": self.server.model_file(model), "weight_dtype": weight_dtype}
        if self.config:
            inputs["config"] = self.add_config(self.config)
        return self.add("UNETLoader" if self.config is STOCK else "ParallelDiTLoader", **inputs)

    def patch(self, class_type, **inputs):
        self.model = self.add(class_type, model=self.model, **inputs)
        return self

    def apply(self, config):
        """Make a stock MODEL parallel."""
        return self.patch("ParallelDiTApply", config=self.add_config(config))

    def lora(self, tensors, strength=1.0):
        """`tensors` are a LoRA's, or the name that `Server.lora_file` gave it. None adds no node."""
        if tensors is not None:
            name = tensors if isinstance(tensors, str) else self.server.lora_file(tensors)
            self.patch("LoraLoaderModelOnly", lora_name=name, strength_model=strength)
        return self

    def in_fp32(self):
        """On a GPU, ComfyUI computes with fp8 and quantised weights in half precision, even under --fp32-unet."""
        return self.patch("ModelComputeDtype", dtype="fp32")

    def sample(self, class_type="KSampler", **changes):
        seed = {} if class_type == "KSamplerAdvanced" else {"seed": 5, "denoise": 1.0}
        links = {"model": self.model, "positive": self.positive, "negative": self.negative, "latent_image": self.latent}
        self.latent = self.add(class_type, **(links | SAMPLING | seed | changes))
        return self

    def queue(self, **extras):
        self.name = self.server.new_name()
        self.add("TestSave", latent=self.latent, name=self.name)
        self.prompt = self.server.queue(self.nodes, **extras)
        return self

    def result(self):
        self.server.finish(self.prompt)
        return self.server.download(self.name)

    def run(self):
        return self.queue().result()

    def again(self):
        """Queue it, or queue it once more. ComfyUI samples again, and keeps the rest."""
        if not hasattr(self, "prompt"):
            return self.run()
        inputs = next(each for each in self.nodes.values() if each["class_type"] == "TestInputs")
        inputs["inputs"]["name"] = self.server.upload(self._case.inputs())
        self.prompt = self.server.queue(self.nodes)
        return self.result()

    def twice(self):
        """The results of queueing it two times. The second finds what the first has left in ComfyUI and the workers."""
        return self.run(), self.again()

    def settled(self):
        """Under dynamic VRAM, stock's first step uses a LoRA's sums before they are rounded. A second run does not."""
        return self.twice()[1]


def host_version():
    text = (find_comfyui() / "comfyui_version.py").read_text().partition("__version__")[2]
    return tuple(map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", text).groups()))


def host_is_old():
    return host_version() < (0, 33)


def host_lacks(model):
    """Why the checkout cannot run this model or case, or None if it can."""
    if model.startswith(("minimax", "ltx", "krea")) and host_is_old():
        return "MiniMax H3, LTX and Krea 2 need ComfyUI 0.33"
    if model.startswith("qwen21") and not (find_comfyui() / "comfy" / "ldm" / "qwen_image21").exists():
        return "this ComfyUI lacks Qwen-Image 2.1"
    return None


def skip_unless_host_has(model):
    if reason := host_lacks(model):
        pytest.skip(reason)
