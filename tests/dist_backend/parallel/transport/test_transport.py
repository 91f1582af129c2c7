"""The shared-memory transport's protocol, its choice, and gloo beside it."""

import ctypes
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.benchmarks import slow_link
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.parallel.transport.ring_buffer import Request, RingEnd
from comfyui_parallel_dit.dist_backend.planning.plan import Machines, Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.environment import worker_environment
from comfyui_parallel_dit.dist_backend.pool.link_settings import (
    TRANSPORT_VARIABLE,
    LinkSettings,
    fallback,
    first_choice,
)
from support.cases import TOLERANCE, distance
from support.faults import wait_for_exit

pytestmark = pytest.mark.slow

TWO, GPUS = ("cpu",) * 2, Plan(("cuda:0", "cuda:1"), 2)
PLANS = {
    "ulysses": Plan(TWO, 2),
    "ring": Plan(TWO, ring=2),
    "cfg": Plan(TWO, cfg=2),
    "sharded": Plan(TWO, 2, fsdp=2),
    "sharded and offloaded": Plan(TWO, 2, fsdp=2, offload="sequential"),
    "tensor": Plan(TWO, tensor=2),
    "pipefusion": Plan(TWO, stages=2, patches=3),
}


class LateCopies(list):
    """As on a GPU's stream: a copy happens some time after it was asked for, and in order."""

    def copy(self, target, source, size, ready):
        self.append(job := SimpleNamespace(arguments=(target, source, size), is_done=False))
        return SimpleNamespace(query=lambda: job.is_done)

    def finish_one(self):
        if self:
            (job := self.pop(0)).is_done = True
            ctypes.memmove(*job.arguments)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=6), st.randoms())
def test_a_ring_delivers_every_message_however_its_ends_and_copies_take_turns(sizes, random):
    memory, counters = torch.zeros(32, dtype=torch.uint8), tuple(memoryview(bytearray(8)).cast("Q") for _ in range(2))
    ring, streams = range(memory.data_ptr(), memory.data_ptr() + 32), (LateCopies(), LateCopies())
    ends = [RingEnd(is_writer, counters, ring, streams[is_writer].copy) for is_writer in (False, True)]
    sent = torch.arange(sum(sizes)).remainder(251).byte().split(sizes)
    arrived, requests = [torch.zeros_like(each) for each in sent], []
    for message in zip(arrived, sent, strict=True):
        requests.append(request := Request(message, None))
        for end, tensor in zip(ends, message, strict=True):
            end.post(tensor.data_ptr(), len(tensor), request)
    actions = [*(end.advance for end in ends), *(stream.finish_one for stream in streams)]
    for action in [random.choice(actions) for _ in range(100)] + actions * 400:
        action()
        assert all(request.unfinished or torch.equal(*request.tensors) for request in requests)
    assert not any(request.unfinished for request in requests) and not any(end.is_busy for end in ends)


@pytest.fixture(scope="module")
def gloo_pool():
    with pytest.MonkeyPatch.context() as patch, Pool() as pool:
        patch.setenv(TRANSPORT_VARIABLE, "gloo")
        pool.examine(PLANS["ulysses"])
        patch.undo()
        yield pool


@pytest.mark.parametrize("plan", PLANS)
def test_both_transports_are_exact_and_give_the_same_bits(pool, gloo_pool, flux, plan):
    results = {}
    for each in (pool, gloo_pool):
        result = flux.run(each, PLANS[plan], drift=[0, 0])[1]
        results[each.status()["transport"]] = result
    assert distance(results["gloo"], flux.expected) < TOLERANCE
    assert torch.equal(results["shared_memory"], results["gloo"])


def test_a_message_longer_than_its_ring_arrives(pool):
    """The doctor's probe is 32 MB each way, and between three workers a ring has 16."""
    workers = pool.examine(Plan(("cpu",) * 3, 3))
    assert all(
        speed > 0 for rank, each in enumerate(workers) for to, speed in enumerate(each["bandwidth"]) if to != rank
    )


def test_shared_memory_opens_no_socket_and_no_file_that_a_kill_could_leave(pool):
    before = set(os.listdir("/dev/shm"))
    pool.examine(PLANS["ulysses"])
    workers = [psutil.Process(worker["pid"]) for worker in pool.status()["workers"]]
    for worker in workers:
        shared = [line for line in Path(f"/proc/{worker.pid}/maps").read_text().splitlines() if " rw-s " in line]
        assert len(shared) == 2 and all("/memfd:parallel-dit (deleted)" in line for line in shared)
        assert worker.net_connections("all") == []
    workers[0].send_signal(signal.SIGKILL)
    wait_for_exit([worker.pid for worker in workers])
    assert set(os.listdir("/dev/shm")) <= before


def test_the_rings_pages_are_in_memory_before_the_first_request():
    with Pool() as pool:
        pool.examine(PLANS["ulysses"])
        mappings = psutil.Process(pool.status()["workers"][0]["pid"]).memory_maps()
        # In each of two lanes, the ring that it writes and the one that it reads.
        assert sum(each.rss for each in mappings if "memfd" in each.path) >= 4 * 32 * 2**20


@pytest.mark.skipif(not slow_link.is_available(), reason="no namespaces")
def test_the_demo_runs_where_dev_shm_is_full(tmp_path):
    script = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$0" demo --steps 1 --verbose'
    command = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        script,
        Path(sys.executable).with_name("parallel-dit"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "joined by shared_memory" in result.stderr, result.stderr


def test_a_pool_of_one_makes_no_process_group(pool):
    (worker,) = pool.examine(Plan(("cpu",)))
    assert worker["backend"] is None and pool.status()["transport"] is None
    assert psutil.Process(pool.status()["workers"][0]["pid"]).net_connections("all") == []


@pytest.mark.skipif(not slow_link.is_available(), reason="no namespaces")
def test_the_slow_links_benchmark_cannot_go_round_its_limit(monkeypatch):
    monkeypatch.setenv(TRANSPORT_VARIABLE, "shared_memory")
    assert slow_link.on_slow_link(os.getenv, TRANSPORT_VARIABLE) == "gloo"


def test_the_transport_is_nccl_where_there_is_one_and_else_shared_memory(monkeypatch):
    apart = Machines("lab", TWO, 1)
    for has_nccl, plan, expected in (
        (True, GPUS, "nccl"),
        (False, GPUS, "shared_memory"),
        (True, PLANS["ring"], "shared_memory"),
        (True, replace(PLANS["ring"], machines=apart), "gloo"),
    ):
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda has_nccl=has_nccl: has_nccl)
        assert first_choice(plan).transport == expected


@pytest.mark.parametrize("value", ["nccl", "shm"])
def test_a_transport_that_cannot_be_had_is_refused_with_those_that_can(monkeypatch, value):
    monkeypatch.setenv(TRANSPORT_VARIABLE, value)
    with pytest.raises(InputError, match=f"{TRANSPORT_VARIABLE} is '{value}'.*shared_memory or gloo"):
        first_choice(PLANS["ring"])


@pytest.mark.parametrize(
    ("transport", "free_shm", "expected"),
    [
        ("nccl", 2**33, [("nccl", False, True)]),
        ("nccl", 2**26, [("nccl", True, False), ("nccl", False, False)]),
        ("shared_memory", None, [("shared_memory", False, True), ("gloo", False, True)]),
    ],
)
def test_gpus_fall_back_one_step_at_a_time(transport, free_shm, expected):
    tried = [LinkSettings(transport)]
    while found := fallback(tried[-1], True, free_shm):
        tried.append(found[0])
    assert tried[1:] == [LinkSettings(*each) for each in expected]


def test_nccl_orders_its_launches_across_communicators():
    assert worker_environment(GPUS.devices, 0, True)["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"
