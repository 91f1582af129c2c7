import json
import logging
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.attention import choice, kernels
from comfyui_parallel_dit.dist_backend.attention.candidates import CANDIDATES, Candidate, asked_for, suitable
from comfyui_parallel_dit.dist_backend.attention.choice import AttentionSize, KernelSelector
from comfyui_parallel_dit.dist_backend.errors import ParallelDiTError
from comfyui_parallel_dit.dist_backend.planning.config import CACHE_VARIABLE, KERNELS, LOSSY_KERNELS
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.kernel_choices import KernelChoices
from support.cases import TOLERANCE
from support.faults import Faults
from support.models import seeded

CPU = torch.device("cpu")
RING = AttentionSize(10, 10, ring=2, needs_lse=True)


def zero_lse(q, k, v):
    out, lse = kernels.torch_cpu(q, k, v)
    return out, torch.zeros_like(lse)


def base_two_lse(q, k, v):
    out, lse = kernels.torch_cpu(q, k, v)
    return out, lse * 1.442695


def no_lse(q, k, v):
    return kernels.torch_cpu(q, k, v, needs_lse=False)


def slow(q, k, v):
    time.sleep(0.02)
    return kernels.torch_cpu(q, k, v)


@pytest.fixture
def offer(monkeypatch):
    """Makes these functions the only kernels that suit the CPU."""

    def offer(**functions):
        for name, function in functions.items():
            own = Candidate(lambda lse, function=function: function, () if function else ("no_such_module",))
            monkeypatch.setitem(CANDIDATES, name, replace(own, lossy=CANDIDATES.get(name, own).lossy))
        monkeypatch.setattr(choice, "suitable", lambda *call: list(functions))

    return offer


def chosen(preference="auto", size=None, tokens=10, worker=None):
    worker, q = worker or KernelSelector(CPU), seeded("q", 1, tokens, 2, 64)
    worker.used.clear()
    torch.testing.assert_close(worker.preferring(preference, size)(q, q, q)[0], kernels.torch_cpu(q, q, q)[0])
    return worker.used.pop()


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (zero_lse, "log-sum-exp is off"),
        (base_two_lse, "log-sum-exp is off"),
        (no_lse, "gives no log-sum-exp"),
        (lambda q, k, v: kernels.torch_cpu(q, k, v * torch.nan), "output is off by nan"),
        (lambda q, k, v: kernels.torch_cpu(q, k[:, :32], v[:, :32]), "output is off"),
        (lambda q, k, v: kernels.torch_cpu(q, k.sub_(k.mean(1, keepdim=True)), v), "changes its inputs"),
        (lambda q, k, v: q @ k, "must match the size"),
    ],
)
def test_a_wrong_kernel_is_passed_over_with_a_warning_however_fast(offer, caplog, wrong, complaint):
    offer(absent=None, wrong=wrong, right=slow)
    with caplog.at_level(logging.WARNING):
        assert chosen(size=RING) == "right"
    assert len(caplog.records) == 1
    assert "wrong" in caplog.text and complaint in caplog.text


def test_only_ring_needs_a_log_sum_exp(offer):
    offer(first=slow, second=no_lse)
    assert (chosen(size=AttentionSize(10, 10, ulysses=2)), chosen(size=RING)) == ("second", "first")


def test_each_class_of_sizes_gets_its_own_fastest_kernel_and_is_timed_once(offer, caplog):
    def slow_if(is_long):
        return lambda q, k, v: (slow if (q.shape[1] > 64) == is_long else kernels.torch_cpu)(q, k, v)

    offer(for_short=slow_if(True), for_long=slow_if(False))
    worker = KernelSelector(CPU)
    with caplog.at_level(logging.INFO):
        names = [chosen(tokens=tokens, worker=worker) for tokens in (9, 100, 16, 128)]
    assert names == ["for_short", "for_long"] * 2
    assert [each.message.split()[2] for each in caplog.records] == ["for_short", "for_long"]
    assert "up to 128 queries and 128 keys; for_short 2" in caplog.text


def test_a_named_kernel_is_used_though_it_is_slower(offer):
    offer(torch_flash=kernels.torch_cpu, flash_attn_4=slow, sage=slow)
    assert [chosen(each) for each in ("auto", "flash_attn_4", "sage")] == ["torch_flash", "flash_attn_4", "sage"]


def test_a_lossy_kernel_is_never_timed_unasked(offer):
    offer(torch_flash=slow, sage=slow, sage_fp8=kernels.torch_cpu, sage_3=kernels.torch_cpu)
    names = [chosen(each) for each in ("auto", "torch", "sage", "sage_3")]
    assert names == ["torch_flash", "torch_flash", "sage_fp8", "sage_3"]


@pytest.mark.parametrize(
    ("sage", "warning"), [(None, "sage is not installed"), (zero_lse, "Not using the attention kernel sage")]
)
def test_a_named_kernel_that_cannot_be_had_gives_way_with_a_warning(offer, caplog, sage, warning):
    offer(torch_flash=kernels.torch_cpu, sage=sage)
    assert chosen("sage", RING) == "torch_flash"
    assert warning in caplog.text


def test_asking_for_a_kernel_that_cannot_run_gives_a_warning(caplog):
    assert chosen("sage") == "torch_cpu"
    assert "sage cannot run float32 on cpu" in caplog.text


def test_there_is_no_unfused_last_resort(offer):
    offer(torch_cpu=zero_lse)
    with pytest.raises(ParallelDiTError, match="No fused attention kernel works"):
        chosen(size=RING)


def test_a_choice_is_remembered_until_its_file_is_damaged_or_its_kernel_fails(offer, tmp_path, monkeypatch):
    def in_a_new_pool():
        return chosen(size=RING, worker=KernelSelector(CPU, KernelChoices().agree))

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    offer(first=slow, second=kernels.torch_cpu)
    assert in_a_new_pool() == "second"
    offer(first=kernels.torch_cpu, second=slow)
    assert in_a_new_pool() == "second"
    (file,) = tmp_path.glob("kernels/*")
    file.write_text(file.read_text()[:20])
    assert in_a_new_pool() == "first"
    offer(first=zero_lse, second=slow)
    assert in_a_new_pool() == json.loads(file.read_text())["kernel"] == "second"


def test_a_choice_that_cannot_be_saved_still_holds(offer, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "file"))
    offer(first=slow, second=kernels.torch_cpu)
    assert chosen(worker=KernelSelector(CPU, KernelChoices().agree)) == "second"
    assert "cannot be saved" in caplog.text


def test_real_workers_that_each_time_another_kernel_faster_agree_on_one(flux, tmp_path, monkeypatch, caplog):
    for name, value in (Faults(tmp_path).environment | {"TEST_KERNELS": "1", CACHE_VARIABLE: str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    with Pool() as pool, caplog.at_level(logging.INFO):
        for plan in (Plan(("cpu",) * 2, 2), Plan(("cpu",) * 2, ring=2)):
            assert flux.error(pool, plan) < TOLERANCE
            first, second = (worker["kernels"] for worker in pool.status()["workers"])
            assert first == second and len(first) == 1
            assert f"Attention kernel: {first[0]} (" in caplog.text
    questions = [json.loads(file.read_text())["question"] for file in tmp_path.glob("kernels/*")]
    assert sorted(("log-sum-exp" in each, "ring 2" in each) for each in questions) == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("preference", "capability", "dtype", "expected"),
    [
        ("auto", 90, torch.bfloat16, "TORCH flash_attn_2 flash_attn_3 flash_attn_4 flashinfer"),
        ("auto", 86, torch.float16, "TORCH flash_attn_2 flash_attn_4 flashinfer"),
        ("torch", 90, torch.float16, "TORCH"),
        ("sage", 89, torch.float16, "sage sage_fp16 sage_fp16_triton sage_fp8"),
        ("sage", 120, torch.float16, "sage"),
        ("sage_3", 120, torch.float16, "sage_3"),
        ("sage_3", 90, torch.float16, ""),
        ("auto", 75, torch.float16, "torch_efficient"),
        ("auto", 90, torch.float32, "torch_efficient"),
    ],
)
def test_only_kernels_that_suit_the_gpu_are_tried(monkeypatch, preference, capability, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
    names = [name for name in suitable(torch.device("cuda:0"), dtype) if asked_for(preference, name)]
    assert names == expected.replace("TORCH", "torch_cudnn torch_flash torch_efficient").split()


def test_the_config_can_name_every_gpu_kernel_and_knows_which_are_lossy():
    assert set(KERNELS) - {"auto", "torch"} == set(CANDIDATES) - {"torch_cpu"}
    assert set(LOSSY_KERNELS) == {name for name, each in CANDIDATES.items() if each.lossy}


@pytest.mark.parametrize("name", ["torch_flash", "torch_cudnn", "torch_efficient"])
def test_torchs_gpu_kernels_are_called_in_a_way_that_torch_accepts(name):
    q, k = (torch.empty(2, tokens, 3, 64, dtype=torch.float16, device="meta") for tokens in (37, 53))
    out, lse = getattr(kernels, name)(q, k, k)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (2, 37, 3), torch.float32)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=5).filter(any))
def test_blocks_of_keys_merge_into_the_whole_even_if_some_are_empty(sizes):
    q, k, v = seeded("q", 2, 5, 3, 16) * 3, seeded("k", 2, sum(sizes), 3, 16), seeded("v", 2, sum(sizes), 3, 16)
    kernel = kernels.for_any_shape(lambda *call: kernels.torch_cpu)
    total, *rest = (kernel(q, *block) for block in zip(k.split(sizes, 1), v.split(sizes, 1), strict=True))
    for partial in rest:
        total = kernels.merge(total, partial)
    torch.testing.assert_close(total, kernel(q, k, v))
