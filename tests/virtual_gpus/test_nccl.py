"""The stand-in for NCCL gives torch's own process group the right values, and fails where NCCL would."""

import queue
import threading
from pathlib import Path

import pytest

from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from support.cases import TOLERANCE, distance
from support.virtual_gpu.machine import PeerToPeer, VirtualGpus

pytestmark = pytest.mark.slow


@pytest.fixture
def lines_of(tmp_path):
    """What the ranks print, as they print it."""
    ranks, lines = [], queue.SimpleQueue()

    def lines_of(scenario, size=2):
        gpus, script = VirtualGpus(tmp_path, size), Path(__file__).with_name("nccl_ranks.py")
        ranks.extend(gpus.start("-u", script, scenario, rank, size, tmp_path / "rendezvous") for rank in range(size))
        for each in ranks:
            threading.Thread(target=lambda each=each: [*map(lines.put, each.stdout), each.stdout.close()]).start()
        return iter(lambda: lines.get(timeout=90), None)

    yield lines_of
    for each in ranks:
        each.kill()
        each.wait()


def test_exchanges_of_uneven_sizes_sums_and_gathers_on_four_gpus(lines_of):
    results = (line for line in lines_of("exchanges", 4) if "]" in line or "Error" in line)
    assert all("[1, 2, 2, 3, 3, 3, 4, 4, 4, 4] [16, 17, 18, 19]" in next(results) for _ in range(4))


@pytest.mark.parametrize(
    ("scenario", "complaint"),
    [
        ("other_sizes", "16 bytes)"),
        ("other_calls", "(ncclAllGather of dtype"),
        ("other_orders", "is still waiting to"),
        ("both_send_first", "is still waiting to send"),
        ("one_gpu", "Duplicate GPU"),
    ],
)
def test_a_broken_rule_is_an_error_or_a_visible_hang(lines_of, scenario, complaint):
    assert complaint in next(line for line in lines_of(scenario) if complaint in line or "finished" in line)


@pytest.mark.parametrize("transport", ["nccl", "shared_memory"])
def test_a_pool_does_without_peer_to_peer_where_it_is_broken(tmp_path, wan, caplog, transport):
    gpus = VirtualGpus(tmp_path, peer_to_peer=PeerToPeer.BROKEN)
    with gpus.for_new_processes(**{TRANSPORT_VARIABLE: transport}), Pool() as pool:
        plan = Plan(("cuda:0", "cuda:1"), 2, patience=8)
        ours = wan.call(pool, plan)
        assert (pool.status()["transport"], pool.peer_to_peer) == (transport, False)
    assert distance(ours, wan.expected) < TOLERANCE
    assert "without peer-to-peer" in caplog.text
