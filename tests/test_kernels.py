import logging

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.attention import choice, kernels
from comfyui_parallel_dit.dist_backend.attention.intercept import Intercept
from comfyui_parallel_dit.dist_backend.errors import ParallelDiTError
from support.models import seeded

CPU = torch.device("cpu")


def zero_lse(q, k, v, bias=None):
    out, lse = kernels.torch_cpu(q, k, v, bias)
    return out, torch.zeros_like(lse)


def base_two_lse(q, k, v, bias=None):
    out, lse = kernels.torch_cpu(q, k, v, bias)
    return out, lse * 1.442695


def not_installed():
    raise ModuleNotFoundError


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (zero_lse, "log-sum-exp is off"),
        (base_two_lse, "log-sum-exp is off"),
        (lambda q, k, v, bias: kernels.torch_cpu(q, k, v * torch.nan), "output is off by nan"),
        (lambda q, k, v, bias: kernels.torch_cpu(q, k[:, :32], v[:, :32]), "output is off"),
        (lambda q, k, v, bias: q @ k, "must match the size"),
    ],
)
def test_a_wrong_kernel_is_passed_over_with_a_warning(caplog, wrong, complaint):
    loaders = {"absent": not_installed, "wrong": lambda: wrong, "right": lambda: kernels.torch_cpu}
    with caplog.at_level(logging.WARNING):
        chosen = choice.Kernels(CPU, loaders).first_sound(list(loaders), "auto", torch.bfloat16, 64, False)
    assert chosen is kernels.torch_cpu
    assert len(caplog.records) == 1
    assert "wrong" in caplog.text and complaint in caplog.text


def test_there_is_no_unfused_last_resort():
    with pytest.raises(ParallelDiTError, match="No fused attention kernel works"):
        choice.Kernels(CPU, {"torch_cpu": lambda: zero_lse}).choose("auto", torch.float32, 64)


def test_asking_for_a_kernel_that_cannot_run_gives_a_warning(caplog):
    assert choice.Kernels(CPU).choose("sage", torch.float32, 64) is kernels.torch_cpu
    assert "sage cannot run float32 on cpu" in caplog.text


@pytest.mark.parametrize(
    ("preference", "capability", "dtype", "biased", "expected"),
    [
        ("auto", 9, torch.bfloat16, False, "flash_attn_3 flash_attn_2 torch_flash torch_cudnn torch_efficient"),
        ("auto", 8, torch.float16, False, "flash_attn_2 torch_flash torch_cudnn torch_efficient"),
        ("sage", 12, torch.float16, False, "sage flash_attn_2 torch_flash torch_cudnn torch_efficient"),
        ("torch", 9, torch.float16, False, "torch_flash torch_cudnn torch_efficient"),
        ("auto", 7, torch.float16, False, "torch_efficient"),
        ("sage", 9, torch.float32, False, "torch_efficient"),
        ("flash_attn_2", 9, torch.bfloat16, True, "torch_efficient"),
    ],
)
def test_only_suitable_kernels_are_tried_and_sage_only_on_request(
    monkeypatch, preference, capability, dtype, biased, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert choice.candidates(preference, torch.device("cuda:0"), dtype, biased) == expected.split()


@pytest.mark.parametrize("name", ["torch_flash", "torch_cudnn", "torch_efficient"])
def test_torchs_gpu_kernels_are_called_in_a_way_that_torch_accepts(name):
    q, k = (torch.empty(2, tokens, 3, 64, dtype=torch.float16, device="meta") for tokens in (37, 53))
    bias = torch.empty(2, 1, 1, 53, dtype=torch.float16, device="meta") if name == "torch_efficient" else None
    out, lse = getattr(kernels, name)(q, k, k, bias)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (2, 37, 3), torch.float32)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=5).filter(any))
def test_blocks_of_keys_merge_into_the_whole_even_if_some_are_empty(sizes):
    q, k, v = seeded("q", 2, 5, 3, 16) * 3, seeded("k", 2, sum(sizes), 3, 16), seeded("v", 2, sum(sizes), 3, 16)
    kernel = kernels.allowing_empty(kernels.torch_cpu)
    total, *rest = (kernel(q, *block) for block in zip(k.split(sizes, 1), v.split(sizes, 1), strict=True))
    for partial in rest:
        total = kernels.merge(total, partial)
    torch.testing.assert_close(total, kernel(q, k, v))


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"scale": 1.0}, {"attn_mask": torch.ones(2, 2, dtype=torch.bool)}]
)
def test_attention_that_the_kernels_would_get_wrong_is_refused(options):
    q = torch.ones(1, 1, 2, 8)
    with Intercept(lambda q, k, v, bias: q), pytest.raises(NotImplementedError):
        F.scaled_dot_product_attention(q, q, q, **options)
