"""A real ComfyUI server on loopback, in a folder of its own, with this pack and the benchmarks' nodes."""

import json
import math
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...dist_backend.errors import ParallelDiTError
from ...dist_backend.utils import system

_HERE = Path(__file__).resolve().parent
# The folder beside the models that holds another checkout of the pack.
BASELINE = "baseline"
# A node's name -> its class and its inputs.
Graph = Mapping[str, tuple[str, Mapping[str, Any]]]


def copy_pack(checkout: Path, to: Path) -> None:
    """A copy, because on Windows a link takes special rights."""
    for name in ("nodes", "dist_backend"):
        shutil.copytree(checkout / name, to / name, dirs_exist_ok=True)
    for file in checkout.glob("*.py"):
        shutil.copy(file, to)


class Server:
    def __init__(
        self, comfyui: Path, folder: Path, flags: Sequence[str], deadline: float = math.inf, pack: Path | None = None
    ) -> None:
        """Every wait ends with an error at the `deadline`, which is on the clock of `time.monotonic`."""
        self.folder, self.deadline, nodes = folder, deadline, folder / "custom_nodes"
        for name in ("diffusion_models", "loras", "vae", "upscale_models"):
            (folder / "models" / name).mkdir(parents=True, exist_ok=True)
        copy_pack(pack or _HERE.parents[1], nodes / "pack")
        shutil.copy(_HERE / "bench_nodes.py", nodes)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(self._port), "--disable-api-nodes"]
        command += ["--base-directory", str(folder), "--database-url", "sqlite:///:memory:", *flags]
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(command, cwd=comfyui, stdout=log, stderr=log, **system.tied_to_parent())
        try:
            self.wait_for(self._is_up)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def ask(self, route: str, body: object = None) -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data, seconds = None if body is None else json.dumps(body).encode(), self.deadline - time.monotonic()
        try:
            with opener.open(f"http://127.0.0.1:{self._port}{route}", data, min(max(seconds, 1), 600)) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise ParallelDiTError(f"ComfyUI refused {route}: {error.read().decode(errors='replace'):.600}") from None

    @property
    def pid(self) -> int:
        return self._process.pid

    def run(self, graph: Graph, meanwhile: Callable[[], object] = lambda: None) -> None:
        self.finish(self.queue(graph), meanwhile)

    def queue(self, graph: Graph) -> str:
        prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}
        return self.ask("/prompt", {"prompt": prompt})["prompt_id"]

    def finish(self, number: str, meanwhile: Callable[[], object] = lambda: None) -> None:
        status = self.wait_for(lambda: (meanwhile(), self.ask(f"/history/{number}"))[1])[number]["status"]
        if status["status_str"] != "success":
            details = status["messages"][-1][1]
            raise ParallelDiTError(f"{details.get('node_type')}: {details.get('exception_message', 'interrupted')}")

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        while self._process.poll() is None:
            if result := condition():
                return result
            if time.monotonic() > self.deadline:
                raise TimeoutError("out of time")
            time.sleep(0.1)
        output = (self.folder / "log").read_text(errors="replace")[-1500:]
        raise ParallelDiTError(f"ComfyUI {system.describe_exit(self._process.returncode)}. Its last output:\n{output}")

    def _is_up(self) -> bool:
        try:
            return bool(self.ask("/queue"))
        except OSError:
            return False
