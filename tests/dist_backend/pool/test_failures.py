"""Real workers that die, freeze, fail or are cancelled. Every wait ends, and the next call is right."""

import os
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import StallError, UnsupportedError, WorkerError
from comfyui_parallel_dit.dist_backend.parallel.transport.process_groups import open_rendezvous
from comfyui_parallel_dit.dist_backend.planning.approximations import Approximations
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from support.cases import TOLERANCE, distance
from support.faults import Faults, wait_for_exit
from support.tiny import drifted

pytestmark = pytest.mark.deadlines

TWO = Plan(("cpu", "cpu"), ulysses=2)
IMPATIENT = replace(TWO, patience=2)


class Cancelled(BaseException):
    """Like ComfyUI's, not an `Exception`."""


class Rig:
    def __init__(self, folder, flux):
        self.faults, self.cancel = Faults(folder), lambda: False
        self.pool = Pool(self._poll)
        self.flux, self.client = flux, flux.on(self.pool).client

    def _poll(self):
        if self.cancel():
            raise Cancelled

    def call(self, plan=TWO):
        return self.flux.call(self.pool, plan)

    def works(self, plan=TWO):
        self.faults.clear()
        self.cancel = lambda: False
        assert distance(self.call(plan), self.flux.expected) < TOLERANCE
        return self.pids()

    def pids(self):
        return [worker["pid"] for worker in self.pool.status()["workers"]]


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny):
    rig = Rig(tmp_path_factory.mktemp("faults"), tiny("flux"))
    with pytest.MonkeyPatch.context() as patch, rig.pool:
        for name, value in rig.faults.environment.items():
            patch.setenv(name, value)
        yield rig


@pytest.mark.parametrize(
    ("do", "at", "message"),
    [
        ("kill", "start", "was killed by SIGKILL"),
        ("kill", "load", "was killed by SIGKILL"),
        ("kill", "exchange", "was killed by SIGKILL"),
        ("segfault", "block", "was ended by SIGSEGV.*Fatal Python error"),
        ("oom", "load", "ran out of memory.*fsdp_degree.*offload"),
        ("oom", "block", "ran out of memory.*ulysses_degree"),
    ],
)
def test_a_failed_worker_is_named_within_five_seconds(rig, do, at, message):
    workers = rig.works()
    if at == "start":
        rig.pool.release()
    elif at == "load":
        rig.client.unload()
    rig.faults.set(do, at)
    with pytest.raises(WorkerError, match=rf"(?s)^Worker rank 1 \(cpu\) .*{message}") as error:
        rig.call()
    assert rig.faults.seconds_since() < 5
    assert rig.pool.status()["last_error"] == str(error.value)
    wait_for_exit(workers)
    rig.works()


def test_a_bug_on_one_worker_is_left_to_the_host_with_its_traceback(rig):
    rig.works()
    rig.faults.set("raise", "block")
    with pytest.raises(UnsupportedError, match=r"(?s)ZeroDivisionError: a bug in a block.*Traceback.*in fail"):
        rig.call()
    assert rig.faults.seconds_since() < 5
    rig.works()


def test_a_worker_that_dies_idle_is_reported_and_replaced(rig):
    workers = rig.works()
    os.kill(workers[1], signal.SIGKILL)
    wait_for_exit(workers)
    status = rig.pool.status()
    assert status["state"] == "stopped"
    assert "rank 1 (cpu) was killed by SIGKILL" in status["last_error"]
    rig.works()


@pytest.mark.parametrize(
    ("do", "at", "activity"),
    [
        ("freeze", "block", r"rank 1 \(cpu\) is frozen"),
        ("hang", "exchange", r"rank 1 \(cpu\) was in the block transformer_blocks.0\."),
    ],
)
def test_the_watchdog_ends_a_stall_and_says_who_was_where(rig, do, at, activity):
    # Rank 0 polls its ring buffers while it waits, which must not pass for work.
    for plan in (replace(TWO, ulysses=1, ring=2), replace(TWO, ulysses=1, cfg=2), TWO):
        workers = rig.works(plan)
    rig.faults.set(do, at)
    with pytest.raises(
        StallError,
        match=rf"rank 0 \(cpu\) was in the block transformer_blocks.0, waiting.*{activity}.*watchdog_seconds",
    ):
        rig.call(IMPATIENT)
    wait_for_exit(workers)
    rig.works()


def test_the_watchdog_leaves_slow_work_alone(rig):
    workers = rig.works()
    rig.faults.set("spin", "block", seconds=2.5)
    assert distance(rig.call(replace(TWO, patience=1.5)), rig.flux.expected) < TOLERANCE
    assert rig.pids() == workers


@pytest.mark.parametrize("plan", [TWO, replace(TWO, ulysses=1, ring=2), replace(TWO, ulysses=1, cfg=2)], ids=str)
def test_a_cancel_stops_all_ranks_inside_the_step_and_keeps_the_weights(rig, plan):
    workers = rig.works(plan)
    # Only one rank is slow, so under CFG parallel the other could run blocks ahead.
    rig.faults.set("spin", "block", seconds=1.5)
    rig.cancel = rig.faults.reached
    started = time.monotonic()
    with pytest.raises(Cancelled):
        rig.call(plan)
    assert time.monotonic() - started < 2 * 1.5 + 1, "the step has four blocks"
    assert rig.pool.holds(rig.client.spec)
    assert rig.works(plan) == workers


@pytest.mark.parametrize(
    "shortcuts",
    [Approximations(first_block=0.1), Approximations(broadcast=(2, 2)), Approximations(window=4, methods=[0] * 4)],
    ids=["first_block", "broadcast", "fast"],
)
def test_a_cancel_under_a_lossy_method_leaves_nothing_for_the_next_call(rig, shortcuts):
    workers, inputs = rig.works(), rig.flux.inputs
    rig.flux.step(rig.pool, TWO, drifted(inputs, 0.001), 0, shortcuts)
    rig.faults.set("spin", "block", seconds=0.3)
    rig.cancel = rig.faults.reached
    with pytest.raises(Cancelled):
        rig.flux.run(rig.pool, TWO, drifted(inputs, 1), lambda step: shortcuts)
    rig.faults.clear()
    (ours,) = rig.flux.run(rig.pool, TWO, inputs, lambda step: shortcuts, drift=[0])
    assert distance(ours, rig.flux.expected) < TOLERANCE
    assert rig.pids() == workers


@pytest.mark.rotating("restarts")
def test_a_cancel_during_a_compile_ends_the_wait(rig):
    rig.works()
    rig.cancel = lambda: any(worker["place"] == "compiling" for worker in rig.pool.status()["workers"])
    with pytest.raises(Cancelled):
        # The first step only records the blocks.
        rig.flux.run(rig.pool, replace(TWO, compile="inductor"))
    rig.works()


def test_a_cancel_during_a_load_keeps_the_workers(rig):
    workers = rig.works()
    rig.client.unload()
    rig.faults.set("spin", "load", seconds=1)
    # Only the first read is slow.
    rig.cancel = lambda: rig.faults.reached() and not rig.faults.clear()
    with pytest.raises(Cancelled):
        rig.call()
    assert rig.works() == workers


def test_workers_that_ignore_a_cancel_are_killed(rig):
    workers = rig.works()
    rig.faults.set("hang", "exchange")
    rig.cancel = rig.faults.reached
    with pytest.raises(Cancelled):
        rig.call()
    wait_for_exit(workers)
    rig.works()


@pytest.mark.parametrize("during", ["call", "rest"])
def test_ctrl_c_while_a_request_is_half_sent_ends_the_workers(rig, during):
    def send(pieces):
        raise KeyboardInterrupt

    workers = rig.works()
    rig.pool._current.executor.workers[1].send = send
    with pytest.raises(KeyboardInterrupt):
        rig.call() if during == "call" else rig.pool.rest()
    wait_for_exit(workers)
    assert not rig.pool.status()["failed"]
    rig.works()


def test_bad_input_keeps_the_workers(rig):
    workers = rig.works()
    inputs = rig.flux.inputs
    with pytest.raises(UnsupportedError, match="shapes cannot be multiplied"):
        rig.flux.call(rig.pool, TWO, inputs | {"encoder_hidden_states": inputs["encoder_hidden_states"][..., :5]})
    with pytest.raises(UnsupportedError, match=r"(?s)unexpected keyword argument 'surprise'.*Traceback"):
        rig.flux.call(rig.pool, TWO, inputs | {"surprise": 1})
    job = rig.flux.job(rig.pool)
    with pytest.raises(UnsupportedError, match="a call of the method state_dict"):
        rig.client.call_each([job._replace(call=job.call._replace(method="state_dict"))], torch.device("cpu"))
    assert rig.works() == workers


def test_status_answers_during_a_step_and_release_ends_it(rig):
    workers = rig.works()
    rig.faults.set("hang", "block")
    seen = []

    def look_then_release():
        rig.faults.wait()
        seen.append(rig.pool.status()["state"])
        rig.pool.release()

    (thread := threading.Thread(target=look_then_release)).start()
    with pytest.raises(WorkerError, match="released during this run"):
        rig.call()
    thread.join()
    assert seen == ["running"] and not rig.pool.status()["failed"]
    wait_for_exit(workers)


@pytest.fixture
def over_gloo(rig, monkeypatch):
    """Process groups are what NCCL's settings apply to, and gloo's stand in for NCCL's."""
    monkeypatch.setenv(TRANSPORT_VARIABLE, "gloo")
    with Pool() as pool:
        yield lambda plan=TWO: (rig.flux.call(pool, plan), pool.status())


@pytest.mark.rotating("restarts")
@pytest.mark.parametrize("do", ["hang", "corrupt"])
def test_a_failed_link_test_is_retried_without_peer_to_peer(rig, over_gloo, caplog, do):
    rig.faults.set(do, "exchange", unless="NCCL_P2P_DISABLE")
    assert distance(over_gloo(replace(TWO, patience=12))[0], rig.flux.expected) < TOLERANCE
    assert "without peer-to-peer" in caplog.text and "--shm-size" not in caplog.text


@pytest.mark.rotating("restarts")
def test_a_failed_link_test_in_a_small_container_is_retried_without_dev_shm(rig, over_gloo, caplog, monkeypatch):
    monkeypatch.setenv("TEST_FREE_SHM", str(64 * 2**20))
    rig.faults.set("corrupt", "exchange", unless="NCCL_SHM_DISABLE")
    ours, status = over_gloo()
    assert distance(ours, rig.flux.expected) < TOLERANCE
    assert "without /dev/shm, which has only 64 MB free" in caplog.text and "--shm-size" in caplog.text
    assert "NCCL_P2P_DISABLE" not in psutil.Process(status["workers"][0]["pid"]).environ()


@pytest.mark.rotating("restarts")
def test_a_link_lost_later_in_a_small_container_is_next_started_without_dev_shm(rig, over_gloo, caplog, monkeypatch):
    monkeypatch.setenv("TEST_FREE_SHM", str(64 * 2**20))
    rig.faults.clear()
    over_gloo()
    rig.faults.set("disconnect", "exchange", rank=None, unless="NCCL_SHM_DISABLE")
    with pytest.raises(WorkerError, match="lost its link"):
        over_gloo()
    assert "--shm-size" in caplog.text
    assert distance(over_gloo()[0], rig.flux.expected) < TOLERANCE
    assert "failed their link test" not in caplog.text


@pytest.mark.rotating("restarts")
def test_shared_memory_that_fails_its_test_gives_way_to_gloo(rig, caplog):
    rig.faults.set("corrupt", "shared exchange")
    with Pool() as pool:
        ours = rig.flux.call(pool, TWO)
        assert pool.status()["transport"] == "gloo"
    assert distance(ours, rig.flux.expected) < TOLERANCE
    assert "with gloo, which is much slower" in caplog.text


@pytest.mark.rotating("restarts")
def test_the_rendezvous_ends_at_the_configs_deadline_and_has_none_of_its_own(rig, over_gloo):
    assert open_rendezvous().timeout.total_seconds() > 86400, "the most that the config node takes"
    rig.faults.set("hang", "rendezvous")
    with pytest.raises(StallError, match=r"for 6 s.*joining the other workers"):
        over_gloo(replace(TWO, patience=6))
    assert rig.faults.seconds_since() < 12


def test_over_gloo_too_a_dead_worker_is_named_and_not_its_peers_broken_link(rig, over_gloo):
    rig.faults.clear()
    over_gloo()
    rig.faults.set("kill", "exchange")
    with pytest.raises(WorkerError, match=r"^Worker rank 1 \(cpu\) was killed"):
        over_gloo()
    assert rig.faults.seconds_since() < 5


def test_a_missing_library_says_what_to_install(rig, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('no numpy here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Pool() as pool, pytest.raises(WorkerError, match=r"(?s)no numpy here.*pip install -r requirements.txt"):
        rig.flux.call(pool, Plan(("cpu",)))


@pytest.mark.rotating("restarts")
def test_links_that_never_work_give_an_error(rig):
    rig.faults.set("corrupt", "exchange")
    with Pool() as pool, pytest.raises(WorkerError, match=r"(?s)cannot exchange data.*from rank 1 arrived changed"):
        rig.flux.call(pool, TWO)


def test_a_pause_of_the_parent_and_its_workers_together_is_no_stall(rig):
    workers = rig.works()

    def pause_once():
        rig.cancel = lambda: False
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(IMPATIENT.patience + 1)
        for pid in workers:
            threading.Timer(0.3, os.kill, (pid, signal.SIGCONT)).start()

    rig.cancel = pause_once
    assert distance(rig.call(IMPATIENT), rig.flux.expected) < TOLERANCE
    assert rig.pids() == workers
