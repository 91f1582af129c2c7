"""Two hosts on one machine, each with a torchrun agent: this network namespace, and a second behind a veth pair."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..dist_backend.errors import ParallelDiTError
from ..dist_backend.pool.remote import look_up
from ..dist_backend.utils import system
from ..dist_backend.utils.envs import UNSHARED_STORE
from .checkout import find_comfyui

# From the address block that is set aside for benchmarks, and only ever used inside private namespaces.
_ADDRESSES = ("198.18.0.1", "198.18.0.2")
_ENDS = ("near", "far")
_UP_SECONDS = 180


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class TwoHosts(contextlib.ExitStack):
    """With `apart`, the calling thread must be in a network namespace of its own. Without, both are on loopback."""

    def __init__(
        self,
        folders: Sequence[Path],
        apart: bool,
        environment: Mapping[str, str],
        rate: str | None = None,
        each: int = 1,
    ) -> None:
        """Each host has `each` CPU workers, and its models and log in its folder. `rate` limits each direction."""
        super().__init__()
        self._folders, self._environment, self._each = folders, environment, each
        self.addresses = _ADDRESSES if apart else ("127.0.0.1",) * 2
        self._rendezvous, *self._ports = (_free_port() for _ in range(3))
        self.address = f"{self.addresses[0]}:{self._ports[0]}"
        self._inside: list[list[str]] = [[], []]
        self._agents: dict[int, subprocess.Popen[bytes]] = {}
        if apart:
            self._wire(rate)
        for host in range(2):
            self.callback(self.lose, host)
            self.start(host)

    def _wire(self, rate: str | None) -> None:
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout and holder.stdout.readline()
        self._inside[1] = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        self._run(0, f"ip link add {_ENDS[0]} type veth peer name {_ENDS[1]} netns {holder.pid}")
        for host, (end, address) in enumerate(zip(_ENDS, _ADDRESSES, strict=True)):
            self._run(host, f"ip address add {address}/30 dev {end} && ip link set {end} up && ip link set lo up")
            if rate:
                self._run(host, f"tc qdisc add dev {end} root tbf rate {rate} burst 128kb latency 200ms")

    def _run(self, host: int, script: str) -> None:
        subprocess.run([*self._inside[host], "sh", "-c", script], check=True)

    def start(self, host: int) -> None:
        address, folder = self.addresses[host], self._folders[host]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={self._each}"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.addresses[0]}:{self._rendezvous}"]
        torchrun += ["--max-restarts=3", f"--rdzv-conf=is_host={int(not host)},read_timeout=3600"]
        torchrun += [f"--local-addr={address}", f"--log-dir={folder / 'torchrun'}"]
        worker = [str(Path(sys.executable).with_name("parallel-dit")), "worker", "--devices=cpu"]
        worker += [f"--address={address}", f"--port={self._ports[host]}", f"--models={folder}"]
        worker += [f"--comfyui={comfyui}"] if (comfyui := find_comfyui()) else []
        with (folder / "log").open("ab") as log:
            self._agents[host] = subprocess.Popen(
                [*self._inside[host], *torchrun, "--no-python", *worker],
                env=os.environ | {UNSHARED_STORE: "1", **self._environment},
                stdout=log,
                stderr=log,
                preexec_fn=system.die_with_parent,
            )

    def lose(self, host: int) -> None:
        """Kill a host's torchrun. Our agents there die with it, and their workers with them."""
        if agent := self._agents.pop(host, None):
            agent.kill()
            agent.wait()

    def set_link(self, is_up: bool) -> None:
        self._run(1, f"ip link set {_ENDS[1]} {'up' if is_up else 'down'}")

    def wait(self, pool: str) -> None:
        """Wait until every agent in the roster answers. This process must know the pool by that name."""
        deadline = time.monotonic() + _UP_SECONDS
        while True:
            try:
                for member in look_up(pool)[1]:
                    socket.create_connection((member.host, member.port), 1).close()
                return
            except (ParallelDiTError, OSError) as error:
                if time.monotonic() > deadline:
                    logs = "\n".join((folder / "log").read_text()[-2000:] for folder in self._folders)
                    raise ParallelDiTError(f"The two hosts did not come up: {error}\n\n{logs}") from None
                time.sleep(0.5)
