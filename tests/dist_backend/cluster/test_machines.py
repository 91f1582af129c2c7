"""Pools on several machines: their settings, the splits that suit them, and their costs on paper."""

import json
import math
import re
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.benchmarks.published import FLUX, WAN, WORKLOADS
from comfyui_parallel_dit.benchmarks.two_hosts import TwoHosts
from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning import planner
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.cost import Split, seconds
from comfyui_parallel_dit.dist_backend.planning.hardware import FABRICS
from comfyui_parallel_dit.dist_backend.planning.plan import Machines, make_plan
from comfyui_parallel_dit.dist_backend.planning.simulation import Cluster, best
from comfyui_parallel_dit.dist_backend.pool import Pool, plan_for
from comfyui_parallel_dit.dist_backend.pool.environment import worker_environment
from comfyui_parallel_dit.dist_backend.utils.envs import (
    POOLS_VARIABLE,
    SECRET_FILE_VARIABLE,
    SECRET_VARIABLE,
    address_of,
    read_secret,
)
from support.cases import TOLERANCE
from support.network import private_network

SECRET = "0123456789abcdef"


@pytest.mark.parametrize("text", ["lab=a.example,b=c:7", " Lab = a.example:29600 ; b=c:7\r\n", "b=c:7 lab=a.example"])
def test_pools_are_named_as_people_type_them(monkeypatch, text):
    monkeypatch.setenv(POOLS_VARIABLE, text)
    assert address_of(ParallelConfig(pool=" LAB\u00a0").pool_name) == ("a.example", 29600)
    assert address_of("b") == ("c", 7)


@pytest.mark.parametrize("text", ["lab", "lab=http://a", "lab=a:99999"])
def test_a_pool_that_cannot_be_read_is_named(monkeypatch, text):
    monkeypatch.setenv(POOLS_VARIABLE, text)
    with pytest.raises(InputError, match="name=host"):
        address_of("lab")


def test_the_secret_comes_from_a_file_or_the_environment_and_never_reaches_a_worker(monkeypatch, tmp_path):
    monkeypatch.setenv(SECRET_FILE_VARIABLE, str(file := tmp_path / "secret"))
    with pytest.raises(InputError, match="cannot be read"):
        read_secret()
    file.write_bytes(f"\ufeff{SECRET}\r\n".encode())
    assert read_secret() == SECRET.encode()
    monkeypatch.setenv(SECRET_VARIABLE, "short")
    with pytest.raises(InputError, match="at least 16 characters"):
        read_secret()
    assert SECRET_VARIABLE not in worker_environment(["cpu"], 0, True, "eth0")


def test_the_worker_command_says_that_it_needs_torchrun(capsys):
    assert main(["worker"]) == 1
    assert "through torchrun" in capsys.readouterr().err


@given(
    st.sampled_from([1, 2, 3, 4, 6, 8]),
    st.integers(2, 4),
    st.booleans(),
    st.booleans(),
    st.integers(1, 3),
    st.booleans(),
)
def test_no_split_lets_ulysses_or_tensor_parallel_cross_between_machines(size, count, cfg, halved, batch, everyone):
    tensor, workers = 1 + (halved and size % 2 == 0), size * count
    config = ParallelConfig(tensor_parallel_degree=tensor, use_cfg_parallel=cfg and workers % (2 * tensor) == 0)
    plan = make_plan(config, machines=Machines("lab", ("cuda:0",) * workers, size))
    splits = planner.allowed(plan, 2, batch, everyone)
    assert max(split.busy(plan) for split in splits) == workers
    for split in splits:
        inside = split.ulysses * tensor
        assert all(first // size == (first + inside - 1) // size for first in range(0, split.busy(plan), inside))


def test_only_a_ring_that_crosses_pays_for_the_network():
    (model_shape, work), cluster = WORKLOADS[FLUX], Cluster("rtx4090", FABRICS["pcie"], 16)
    plan, rates = cluster.plan(ParallelConfig()), cluster.rates()
    slow = replace(rates, far_link=rates.far_link / 100)
    for split, crosses in ((Split(ring=2, ulysses=4), False), (Split(ring=4, ulysses=4), True)):
        assert (
            seconds(plan, split, work, model_shape, slow) > seconds(plan, split, work, model_shape, rates)
        ) == crosses


@pytest.mark.parametrize("fabric", FABRICS)
def test_on_paper_more_gpus_are_never_slower_nor_better_than_perfect(fabric):
    model_shape, work = WORKLOADS[WAN]
    counts = 8, 16, 64
    gains = [best(Cluster("h100", FABRICS[fabric], count), ParallelConfig(), work, model_shape)[2] for count in counts]
    assert gains == sorted(gains) and all(1 < gain < count for gain, count in zip(gains, counts, strict=True))


def test_every_simulated_table_names_its_gpu_and_a_link_that_it_has(capsys, model_file):
    assert main(["plan", str(model_file("wan_t2v")), "--gpu", "rtx4090"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("Simulated rtx4090") == printed.count("s/call") == 2
    assert "NVLink" not in printed and "Measuring" not in printed


def test_simulated_figures_say_so_and_come_with_their_error(tmp_path, capsys, model_file, monkeypatch):
    assert main(["plan", str(model_file("wan_t2v")), "--frames", "81", "--simulate", "8", "12", "64"]) == 0
    printed = capsys.readouterr().out
    assert "SIMULATED" in printed and len(re.findall(r"64 GPUs +[\d.e-]+ +[\d.]+ ", printed)) == 3
    assert "no whole number of machines" in printed
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    assert main(["bench", "--only", "scale", "--json", str(tmp_path / "out")]) == 0
    figures = {each["name"]: each["value"] for each in json.loads((tmp_path / "out").read_text())["scale"]["figures"]}
    assert "SIMULATED" in capsys.readouterr().out and math.isfinite(figures["mean size of the error"])


@pytest.mark.rotating("more processes")
@pytest.mark.slow
def test_two_hosts_of_two_workers_run_ulysses_or_tensor_parallel_inside_and_a_ring_across(tmp_path, monkeypatch, wan):
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        shutil.copytree(wan.folder, folder / "wan")
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    with private_network() as apart, TwoHosts(folders, apart, {}, each=2) as hosts, Pool() as pool:
        monkeypatch.setenv(POOLS_VARIABLE, f"lab={hosts.address}")
        hosts.wait("lab")
        for degrees in ({"ulysses_degree": 2, "ring_degree": 2}, {"tensor_parallel_degree": 2}, {}):
            plan = plan_for(ParallelConfig(pool="lab", **degrees))
            assert wan.error(pool, plan) < TOLERANCE
        assert [worker["host"] for worker in pool.status()["workers"]] == sorted(hosts.addresses * 2)
