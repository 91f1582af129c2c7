"""A pool on two hosts, each under its own torchrun, driven from a real server."""

import contextlib
import json
import secrets
import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from safetensors import safe_open

from comfyui_parallel_dit.benchmarks.two_hosts import TwoHosts
from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.errors import ParallelDiTError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.pool import Pool, plan_for, remote
from comfyui_parallel_dit.dist_backend.protocol.codec import pack_frame
from comfyui_parallel_dit.dist_backend.protocol.connection import SILENCE_SECONDS, code_version
from comfyui_parallel_dit.dist_backend.utils.envs import POOLS_VARIABLE, SECRET_VARIABLE, address_of
from support import loras, pipelines, vaes
from support.architectures import architecture_file
from support.architectures import flow as architecture_flow
from support.cases import TOLERANCE, distance
from support.comfy import PromptError, Server
from support.faults import Faults, wait_for_exit
from support.models import seeded
from support.network import private_network
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.deadlines]

LAB = {"devices": "auto", "pool": "lab", "ulysses_degree": 1}
HUMO = "WAN21_HuMo"
RING = LAB | {"ring_degree": 2}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folders, faults = [tmp_path_factory.mktemp("host") for _ in range(2)], Faults(tmp_path_factory.mktemp("faults"))
    with pytest.MonkeyPatch.context() as patch, private_network() as apart:
        patch.setenv(SECRET_VARIABLE, secrets.token_hex())
        with TwoHosts(folders, apart, faults.environment) as hosts:
            patch.setenv(POOLS_VARIABLE, f"lab={hosts.address}")
            with Server(tmp_path_factory.mktemp("comfyui"), gpus=0) as server:
                for folder in folders:
                    shutil.copy(server.models / server.model_file("flux_dev"), folder)
                stock = Workflow(server, "flux_dev", STOCK).sample().run()
                hosts.wait("lab")
                yield SimpleNamespace(
                    hosts=hosts, apart=apart, server=server, folders=folders, faults=faults, stock=stock
                )


def is_right(lab, config=RING):
    return distance(Workflow(lab.server, "flux_dev", config).sample().run(), lab.stock) < TOLERANCE


@pytest.mark.parametrize(
    "config",
    [
        RING,
        LAB | {"use_cfg_parallel": True},
        LAB | {"ulysses_degree": 0},
        RING | {"fsdp_degree": 2},
        LAB | {"pipefusion_parallel_degree": 2, "warmup_steps": 9},
    ],
    ids=["ring", "cfg", "planner", "sharded", "pipefusion"],
)
def test_two_hosts_give_the_stock_loaders_latent(lab, config):
    assert is_right(lab, config)
    status = lab.server.status()
    assert sorted(worker["host"] for worker in status["workers"]) == list(lab.hosts.addresses)
    assert status["split"]["ulysses"] == 1


def test_a_lora_travels_and_a_cfg_group_with_no_prompt_joins_the_ring(lab):
    lora = lab.server.lora_file(loras.lora("flux_dev"))
    stock, ours = (
        Workflow(lab.server, "flux_dev", config).lora(lora).sample(cfg=1).run()
        for config in (STOCK, LAB | {"use_cfg_parallel": True})
    )
    assert distance(ours, stock) < TOLERANCE
    assert lab.server.status()["split"]["ring"] == 2


@pytest.mark.parametrize(
    "config", [RING | {"fsdp_degree": 2}, LAB | {"pipefusion_parallel_degree": 2, "warmup_steps": 9}]
)
def test_another_model_crosses_as_plain_data_with_its_lora(lab, config):
    file = lab.server.models / architecture_file(lab.server, HUMO)
    for folder in lab.folders:
        shutil.copy(file, folder)
    with safe_open(file, "pt") as opened:
        layer = next(name for name in opened.offset_keys() if name.endswith("blocks.1.self_attn.v.weight"))
        rows, columns = opened.get_slice(layer).get_shape()
    name = f"diffusion_model.{layer[layer.index('blocks.') :].removesuffix('.weight')}"
    factors = {f"{name}.lora_down.weight": seeded("down", 4, columns), f"{name}.lora_up.weight": seeded("up", rows, 4)}
    lora, unchanged = lab.server.lora_file(factors), architecture_flow(lab.server, HUMO, STOCK).sample().run()
    stock = architecture_flow(lab.server, HUMO, STOCK).lora(lora).sample().run()
    for ours in architecture_flow(lab.server, HUMO, config).lora(lora).sample().twice():
        assert distance(ours, stock) < TOLERANCE < distance(stock, unchanged) / 10
    status = lab.server.status()
    assert status["way"]["engine"] == "comfyui" and all(worker["sent_bytes"] for worker in status["workers"][:1])


def test_a_vae_runs_in_bands_on_both_hosts(lab):
    file, logged = vaes.write(lab.server, "wan21"), len(lab.server.log())
    for folder in lab.folders:
        shutil.copy(lab.server.folder / "models" / "vae" / file, folder)
    stock, ours = (vaes.queue(lab.server, file, each, "VAEDecode", (1, 16, 2, 5, 3)).result() for each in (STOCK, RING))
    assert distance(ours, stock) < TOLERANCE and "runs as stock" not in lab.server.log()[logged:]
    assert all(worker["sent_bytes"] for worker in lab.server.status()["workers"])


def test_a_patch_never_crosses_to_other_machines(lab):
    stock, ours = (
        Workflow(lab.server, "flux_dev", config).patch("TestAttentionClosures").sample().run()
        for config in (STOCK, RING)
    )
    assert distance(ours, stock) < TOLERANCE
    assert "cannot be sent to other machines" in lab.server.status()["way"]["reason"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ulysses_degree": 2}, "must stay inside a machine"),
        ({"tensor_parallel_degree": 2}, "must stay inside a machine"),
        ({"ring_degree": 3}, r"makes 3 worker\(s\), but the pool lab has 2"),
        ({"pool": "127.0.0.1:9"}, "no pool called '127.0.0.1:9'. Choose lab"),
    ],
)
def test_a_workflow_can_only_name_a_pool_and_fit_it(lab, changes, message):
    with pytest.raises(PromptError, match=message):
        Workflow(lab.server, "flux_dev", LAB | changes).sample().run()


def test_a_copy_that_is_missing_or_differs_in_one_bit_is_refused(lab):
    file = lab.server.models / lab.server.model_file("wan_t2v")
    shutil.copy(file, lab.folders[0])
    with pytest.raises(PromptError, match=f"The machine {lab.hosts.addresses[1]} has no wan_t2v.safetensors under"):
        Workflow(lab.server, "wan_t2v", RING).sample().run()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    (lab.folders[1] / file.name).write_bytes(data)
    with pytest.raises(PromptError, match=r"has a copy of wan_t2v\.safetensors that differs"):
        Workflow(lab.server, "wan_t2v", RING).sample().run()
    shutil.copy(file, lab.folders[1])
    stock, ours = (Workflow(lab.server, "wan_t2v", config).sample().run() for config in (STOCK, RING))
    assert distance(ours, stock) < TOLERANCE


def test_a_wrong_secret_another_version_and_a_second_client_are_refused_while_the_pool_serves(lab, monkeypatch):
    assert is_right(lab)
    workers, config = lab.server.pids(), ParallelConfig(pool="lab")
    with pytest.raises(ParallelDiTError, match="Another client is using it"), Pool() as second:
        second.examine(plan_for(config))
    with monkeypatch.context() as patch, pytest.raises(ParallelDiTError, match="has another secret"):
        patch.setenv(SECRET_VARIABLE, secrets.token_hex())
        plan_for(config)
    with monkeypatch.context() as patch, pytest.raises(ParallelDiTError, match=f"version {code_version()}.*is older"):
        patch.setattr(remote, "code_version", lambda: "older")
        plan_for(config)
    # A client that skips the challenge is told nothing.
    with socket.create_connection(address_of("lab"), 5) as raw, contextlib.suppress(ConnectionResetError):
        raw.sendall(b"".join(pack_frame({"version": code_version(), "padding": "x" * 300}, [])))
        assert b"roster" not in raw.makefile("rb").read()
    assert is_right(lab) and lab.server.pids() == workers
    assert secret_is_nowhere(lab, json.dumps([lab.server.status(), lab.server.request("/history")]))


def secret_is_nowhere(lab, text):
    return remote.read_secret().decode() not in text + lab.server.log() + (lab.folders[0] / "log").read_text()


def stuck_run(lab):
    assert is_right(lab)
    lab.faults.set("hang", "block")
    flow = Workflow(lab.server, "flux_dev", RING).sample().queue()
    lab.faults.wait()
    lab.faults.clear()
    return flow, time.monotonic()


@pytest.mark.rotating("restarts")
def test_a_lost_link_is_an_error_in_time_and_the_next_prompt_works_once_it_is_back(lab):
    if not lab.apart:
        pytest.skip("network namespaces are not permitted here")
    flow, started = stuck_run(lab)
    lab.hosts.set_link(False)
    try:
        with pytest.raises(PromptError, match=rf"\(cpu on {lab.hosts.addresses[1]}\) was lost, after 10 s of silence"):
            flow.result()
        assert time.monotonic() - started < SILENCE_SECONDS + 5
    finally:
        lab.hosts.set_link(True)
    lab.hosts.wait("lab")
    assert is_right(lab)


@pytest.mark.rotating("restarts")
def test_a_lost_host_is_an_error_in_time_and_the_next_prompt_works_once_it_is_back(lab):
    flow, started = stuck_run(lab)
    workers = lab.server.pids()
    lab.hosts.lose(1)
    with pytest.raises(PromptError, match=rf"\(cpu on {lab.hosts.addresses[1]}\) was lost"):
        flow.result()
    assert time.monotonic() - started < 5
    wait_for_exit(workers)
    lab.hosts.start(1)
    with pytest.raises(PromptError, match=r"The pool lab.*does not answer"):
        is_right(lab)
    lab.hosts.wait("lab")
    assert is_right(lab)


@pytest.mark.rotating("restarts")
def test_after_a_release_the_command_line_can_attach(lab, tmp_path):
    lab.server.request("/parallel_dit/release", {})
    model = pipelines.write("pixart", tmp_path / "pixart")
    for folder in lab.folders:
        shutil.copytree(model, folder / "pixart")
    flags = ["--model", str(model), "--output", str(tmp_path / "out"), "--pool", "lab", "--ring-degree", "2"]
    assert main(["generate", *flags, *pipelines.flags("pixart"), "--output-type", "pt", "--use-parallel-vae"]) == 0
    assert distance(pipelines.results(tmp_path / "out"), pipelines.plain("pixart", model)) < TOLERANCE
