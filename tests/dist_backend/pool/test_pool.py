"""The pool in ordinary use."""

import logging
import time

import psutil
import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool, executor
from comfyui_parallel_dit.dist_backend.pool.constants import SentConstants
from comfyui_parallel_dit.dist_backend.pool.environment import worker_environment
from comfyui_parallel_dit.dist_backend.pool.logs import WorkerLog
from comfyui_parallel_dit.dist_backend.protocol import messages, precision
from comfyui_parallel_dit.dist_backend.protocol.codec import TensorRef
from comfyui_parallel_dit.dist_backend.worker.channel import HEARTBEAT_SECONDS
from support.cases import TOLERANCE, distance
from support.tiny import Tiny, wan_inputs

CPUS = ("cpu", "cpu")
ULYSSES, RING, CFG = Plan(CPUS, ulysses=2), Plan(CPUS, ring=2), Plan(CPUS, cfg=2)


@pytest.fixture
def sent(monkeypatch):
    """The messages that the pool sends from now on."""
    seen, real = [], executor.Executor.tell
    monkeypatch.setattr(
        executor.Executor, "tell", lambda self, message, *rest: (seen.append(message), real(self, message, *rest))
    )
    return seen


def column(pool, name):
    return [worker[name] for worker in pool.status()["workers"]]


def test_a_new_pool_starts_nothing():
    before = psutil.Process().children()
    assert Pool().status() == {
        "state": "stopped",
        "failed": False,
        "phase": None,
        "run": None,
        "plan": None,
        "split": None,
        "transport": None,
        "models": [],
        "workers": [],
        "last_error": None,
        "last_run": None,
    }
    assert psutil.Process().children() == before


def test_two_models_and_changing_degrees_need_no_restart_or_reload(pool, wan, flux, sent):
    workers = set()
    for plan in (ULYSSES, RING, CFG):
        for model in (wan, flux):
            assert model.error(pool, plan) < TOLERANCE
            workers.update(column(pool, "pid"))
    assert len(workers) == 2
    assert sum(isinstance(message, messages.PlaceWeights) for message in sent) == 2
    assert column(pool, "weight_bytes") == pytest.approx([wan.bytes + flux.bytes] * 2, rel=0.01)
    flux.on(pool).client.unload()
    assert [model["name"] for model in pool.status()["models"]] == ["wan"]


@pytest.mark.parametrize(("batch", "shares_tokens"), [(1, True), (2, False)])
def test_cfg_workers_take_rows_when_they_divide_and_tokens_when_they_do_not(pool, wan, batch, shares_tokens):
    output = wan.run(pool, CFG, wan_inputs(batch), drift=[0, 0])[1]
    # With its own rows, a worker sends only its half of the result, and a byte for each of the two blocks.
    assert (
        min(column(pool, "sent_bytes")) > 2 * output.nbytes
        if shares_tokens
        else column(pool, "sent_bytes") == [output.nbytes // 2 + 2] * 2
    )


def test_ulysses_sends_half_of_q_k_v_and_the_output_for_each_block(pool, wan):
    output = wan.run(pool, ULYSSES, wan_inputs(1, 1, 8, 8), drift=[0, 0])[1]
    blocks, local_tokens, width = 2, 8, 256
    assert column(pool, "sent_bytes")[0] == blocks * 4 * local_tokens * width * 4 // 2 + output.nbytes // 2


def test_a_worker_is_shown_as_idle_as_soon_as_it_has_answered(pool, wan):
    until = time.monotonic() + 4 * HEARTBEAT_SECONDS
    while time.monotonic() < until:
        wan.call(pool, ULYSSES, wan_inputs(1, 1, 32, 32))
        assert column(pool, "place") == ["idle", "idle"]
    wan.on(pool).end_run()


def test_a_constant_is_sent_once_a_run(pool, wan, sent):
    inputs = wan_inputs(text=100)
    for _ in range(2):
        wan.run(pool, ULYSSES, inputs, drift=range(3))
    held = [message.hold.values() for message in sent if isinstance(message, messages.UpdateEngine) and message.hold]
    prompts = [sum(each.nbytes == inputs["encoder_hidden_states"].nbytes for each in tensors) for tensors in held]
    assert prompts == [1, 0, 0, 1, 0, 0]


def test_a_constant_that_is_changed_in_place_is_sent_again():
    constants, text = SentConstants(), torch.zeros(5000)
    constants.replace([text])
    text[-1] = 1
    tree, keep, new = constants.replace([text])
    assert (tree, keep) == ([TensorRef("1")], ["0"])
    assert torch.equal(new["1"], text)


def test_constants_are_bounded():
    constants = SentConstants()
    for number in range(200):
        _, keep, _ = constants.replace([torch.full((2000,), number)])
    assert len(keep) == 64


def test_a_folder_rewritten_in_place_changes_neither_loaded_weights_nor_passes_for_the_old_one(pool, tmp_path):
    before = (old := Tiny("wan", tmp_path)).call(pool, ULYSSES)
    new = Tiny("wan", tmp_path, "retrained")
    assert torch.equal(old.call(pool, ULYSSES), before)
    assert distance(new.call(pool, ULYSSES), before) > 0.1
    old.on(pool).client.unload()
    with pytest.raises(InputError, match="changed on disk"):
        old.call(pool, ULYSSES)


def test_workers_listen_on_loopback_only_and_two_pools_coexist(wan, monkeypatch):
    monkeypatch.setenv("PARALLEL_DIT_TRANSPORT", "gloo")
    with Pool() as pool, Pool() as other:
        assert torch.equal(wan.call(other, RING), wan.call(pool, RING))
        sockets = [each for pid in column(pool, "pid") for each in psutil.Process(pid).net_connections("all")]
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.laddr}
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    assert addresses == {"127.0.0.1"}


def test_a_line_that_every_rank_logs_appears_once_each_time(caplog):
    log = WorkerLog()
    with caplog.at_level(logging.INFO):
        for rank, line in [
            (1, "WARNING slow"),
            (0, "WARNING slow"),
            (0, "only me"),
            (0, "WARNING slow"),
            (1, "WARNING slow"),
        ]:
            log.write(rank, line)
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("WARNING", "[Parallel DiT rank 1] slow"),
        ("INFO", "[Parallel DiT rank 0] only me"),
        ("WARNING", "[Parallel DiT rank 0] slow"),
    ]


def test_workers_get_the_parents_environment_without_its_allocator(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,backend:cudaMallocAsync")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    environment = worker_environment(("cuda:0", "cuda:1"), 1, peer_to_peer=True)
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"
    assert environment["CUDA_VISIBLE_DEVICES"] == "1,3"
    assert environment["NCCL_SOCKET_IFNAME"].startswith("=lo")
    assert environment["OMP_NUM_THREADS"] == "7"


def test_a_worker_starts_whatever_python_prints_and_follows_later_precision_switches(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome'); print('no end of line', end='')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Pool() as pool:
        for allowed in (False, True, False):
            torch.backends.cuda.matmul.allow_fp16_accumulation = allowed
            assert pool.examine(Plan(("cpu",)))[0]["precision"]["allow_fp16_accumulation"] is allowed


def test_precision_switches_carry_over():
    before = precision.read()
    flipped = {name: not value for name, value in before.items()}
    try:
        precision.apply(flipped)
        assert precision.read() == flipped
    finally:
        precision.apply(before)
