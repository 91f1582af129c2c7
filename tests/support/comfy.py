"""A real ComfyUI server on loopback, with this pack and the tests' nodes installed."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch
from safetensors.torch import save_file

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import make_plan

from .models import MODELS, write_model
from .virtual_gpu.machine import VirtualGpus

REPOSITORY = Path(__file__).resolve().parents[2]
# A real user's folder may have dots and hyphens in its name.
PACK_FOLDER = "ComfyUI-ParallelDiT.v1"
# On a GPU ComfyUI would compute in half precision, whose rounding would hide small faults.
FP32 = ("--fp32-unet", "--fp32-vae", "--fp32-text-enc")
MODEL_FOLDERS = ("diffusion_models", "loras", "checkpoints", "vae", "model_patches", "text_encoders")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.02)
    return result


class PromptError(Exception):
    def __init__(self, event, details):
        super().__init__(details.get("exception_message", event))
        self.event, self.details = event, details


class Server:
    def __init__(self, folder, *flags, gpus=2, environment=None, pack=REPOSITORY):
        """`gpus` are `VirtualGpus`, or how many of the usual kind. With 0, ComfyUI is started with --cpu."""
        self.folder = Path(folder)
        self.models = self.folder / "models" / "diffusion_models"
        self._names = itertools.count()
        for name in ("custom_nodes", "input", "output", "tmp", *(f"models/{each}" for each in MODEL_FOLDERS)):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "custom_nodes" / PACK_FOLDER).symlink_to(pack)
        (self.folder / "custom_nodes" / "test_nodes").symlink_to(Path(__file__).parent / "comfy_nodes")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.gpus = (VirtualGpus(self.folder, gpus) if isinstance(gpus, int) else gpus) if gpus else None
        command = [sys.executable, "main.py", "--disable-api-nodes", "--listen", "127.0.0.1", "--port", str(self.port)]
        command += ["--base-directory", str(self.folder), "--database-url", "sqlite:///:memory:"]
        self._command = [*command, *flags, *["--cpu"] * (not gpus)]
        self._environment = (self.gpus.environment if self.gpus else {}) | (environment or {})
        self.start()

    def start(self):
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=find_comfyui(),
                # A shell's background jobs inherit an ignored Ctrl+C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | {"TMPDIR": str(self.folder / "tmp")} | self._environment,
            )
        try:
            wait_until(self._is_up)
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _is_up(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.request("/system_stats")
        except OSError:
            return False

    def log(self):
        return (self.folder / "log").read_text()

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise PromptError("rejected", {"exception_message": error.read().decode()}) from None

    def free(self, is_done, route="/free", **flags):
        """It asks again every 2 s, since ComfyUI sleeps through a request that comes while it collects garbage."""
        for _ in range(8):
            self.request(route, flags)
            with contextlib.suppress(AssertionError):
                return wait_until(is_done, 2)
        raise AssertionError(f"{route} had no effect")

    @contextlib.contextmanager
    def events(self, client):
        """A list that grows by the websocket's events for that client."""
        import aiohttp

        found, has_ended = [], threading.Event()

        async def listen():
            address = f"http://127.0.0.1:{self.port}/ws?clientId={client}"
            async with aiohttp.ClientSession() as session, session.ws_connect(address) as socket:
                while not has_ended.is_set():
                    with contextlib.suppress(asyncio.TimeoutError):
                        if (message := await socket.receive(0.1)).type == aiohttp.WSMsgType.TEXT:
                            found.append(message.json())

        (thread := threading.Thread(target=asyncio.run, args=(listen(),))).start()
        try:
            yield wait_until(lambda: found)
        finally:
            has_ended.set()
            thread.join()

    def status(self):
        return self.request("/parallel_dit/status")

    def pids(self):
        return [worker["pid"] for worker in self.status()["workers"]]

    def config(self, settings):
        """The inputs of a config node, with as many devices as its degrees take, or two if those are left open."""
        if "devices" in settings or "pool" in settings:
            return settings
        if not self.gpus:
            return {"devices": "cpu"} | settings
        try:
            count = len(make_plan(ParallelConfig("cpu", **settings), gpus=0).devices)
        except (InputError, TypeError):
            count = 2
        return {"devices": ",".join(map(str, range(count)))} | settings

    def new_name(self):
        return f"{next(self._names)}.pt"

    def model_file(self, name):
        """The file name of one of `MODELS`, written at first use. Other names pass through."""
        if name not in MODELS:
            return name
        path = self.models / f"{name}.safetensors"
        return (path if path.exists() else write_model(name, path)).name

    def lora_file(self, tensors):
        save_file(tensors, self.folder / "models" / "loras" / (name := f"{next(self._names)}.safetensors"))
        return name

    def upload(self, value):
        torch.save(value, self.folder / "input" / (name := self.new_name()))
        return name

    def download(self, name):
        path = self.folder / "output" / name
        value = torch.load(path, weights_only=True)
        path.unlink()
        return value

    def queue(self, nodes, **extras):
        return self.request("/prompt", {"prompt": nodes, **extras})["prompt_id"]

    def finish(self, prompt):
        status = wait_until(lambda: self.request(f"/history/{prompt}"), 300)[prompt]["status"]
        if status["status_str"] != "success":
            raise PromptError(*status["messages"][-1])

    def ask(self, class_type, **inputs):
        """What one of the tests' output nodes saves."""
        name = self.new_name()
        self.finish(self.queue({"1": {"class_type": class_type, "inputs": inputs | {"name": name}}}))
        return self.download(name)
