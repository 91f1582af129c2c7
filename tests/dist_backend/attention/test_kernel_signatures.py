"""Our calls of other libraries' attention kernels, against what each release's source declares.

`RELEASES` has each function's parameters and what it returns. One test calls stand-ins with exactly those, and another
holds the table against the sources: those that pip can download as they are, and any in PARALLEL_DIT_KERNEL_SOURCES,
which has a folder for each release, named as in the table.
"""

import ast
import importlib.machinery
import inspect
import os
import subprocess
import sys
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention import kernels
from comfyui_parallel_dit.dist_backend.attention.candidates import CANDIDATES
from comfyui_parallel_dit.dist_backend.attention.choice import KernelSelector


class Function(NamedTuple):
    module: str
    file: str
    name: str
    parameters: str
    # The parameter that makes it return the log-sum-exp too: True if it always does, and None if it never does.
    lse: str | bool | None
    # It takes the heads first: always, or unless it is told the other layout.
    heads_first: bool = False
    changes_keys: bool = False


SAGE = "q k v tensor_layout is_causal"
WRAPPED = "q k v dropout_p softmax_scale causal window_size softcap alibi_slopes return_softmax"
FA3 = (
    "q k v softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits "
    "pack_gqa deterministic sm_margin"
)
FA3_CACHE = Function(
    "flash_attn_interface",
    "hopper/flash_attn_interface.py",
    "flash_attn_with_kvcache",
    "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
    "cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale causal "
    "window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin "
    "return_softmax_lse",
    "return_softmax_lse",
)


def sage_2(name, parameters):
    return Function("sageattention", "sageattention/core.py", name, parameters, "return_lse", heads_first=True)


def in_yunchang(name):
    return Function("yunchang.kernels", "yunchang/kernels/attention.py", name, WRAPPED, True)


CUDA_SAGE = f"{SAGE} qk_quant_gran sm_scale pv_accum_dtype smooth_k"
RELEASES = {
    "flash-attention-2.8.3": [
        Function(
            "flash_attn.flash_attn_interface",
            "flash_attn/flash_attn_interface.py",
            "flash_attn_func",
            "q k v dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs",
            "return_attn_probs",
        ),
        FA3_CACHE._replace(name="flash_attn_func", parameters=FA3, lse=None),
        FA3_CACHE,
    ],
    "flash-attention-0251105": [
        FA3_CACHE._replace(name="flash_attn_func", parameters=f"{FA3} return_attn_probs", lse="return_attn_probs"),
        FA3_CACHE,
    ],
    "flash-attn-4==4.0.0b43": [
        Function(
            "flash_attn.cute",
            "flash_attn/cute/interface.py",
            "flash_attn_func",
            "q k v qv gather_kv_indices softmax_scale causal window_size learnable_sink softcap num_splits pack_gqa "
            "deterministic score_mod score_mod_bwd mask_mod aux_tensors aux_scalars block_sparse_tensors "
            "block_sparse_tensors_bwd return_lse gather_bwd_recompute_p gather_bwd_token_chunk config scales",
            "return_lse",
        )
    ],
    "sageattention==1.0.6": [
        sage_2("sageattn", f"{SAGE} sm_scale smooth_k **kwargs")._replace(lse=None, changes_keys=True)
    ],
    "SageAttention-2.2.0": [
        sage_2("sageattn", f"{SAGE} sm_scale return_lse **kwargs"),
        sage_2("sageattn_qk_int8_pv_fp16_cuda", f"{CUDA_SAGE} smooth_v return_lse **kwargs"),
        sage_2("sageattn_qk_int8_pv_fp8_cuda", f"{CUDA_SAGE} smooth_v return_lse **kwargs"),
        sage_2("sageattn_qk_int8_pv_fp8_cuda_sm90", f"{CUDA_SAGE} return_lse **kwargs"),
        sage_2(
            "sageattn_qk_int8_pv_fp16_triton",
            "q k v tensor_layout quantization_backend is_causal attn_mask sm_scale smooth_k return_lse **kwargs",
        ),
        Function(
            "sageattn3",
            "sageattention3_blackwell/sageattn3/api.py",
            "sageattn3_blackwell",
            "q k v attn_mask is_causal per_block_mean **kwargs",
            None,
            heads_first=True,
            changes_keys=True,
        ),
    ],
    "yunchang==0.6.4": [in_yunchang("flashinfer_attn_forward"), in_yunchang("flash_attn_forward_aiter")],
}
# What yunchang's `select_flash_attn_impl` returns for each of its types. It tells Sage's the layout.
YUNCHANG_TYPES = {
    "flashinfer": "flashinfer_attn_forward",
    "aiter": "flash_attn_forward_aiter",
    "sage_fp16": "sageattn_qk_int8_pv_fp16_cuda",
    "sage_fp16_triton": "sageattn_qk_int8_pv_fp16_triton",
    "sage_fp8": "sageattn_qk_int8_pv_fp8_cuda",
    "sage_fp8_sm90": "sageattn_qk_int8_pv_fp8_cuda_sm90",
}
# A kernel, the releases that it is tried on, and whether it gives a log-sum-exp there.
CALLS = [
    ("flash_attn_2", ["flash-attention-2.8.3"], True),
    ("flash_attn_3", ["flash-attention-2.8.3"], True),
    ("flash_attn_3", ["flash-attention-0251105"], True),
    ("flash_attn_4", ["flash-attn-4==4.0.0b43"], True),
    ("sage", ["sageattention==1.0.6"], False),
    ("sage", ["SageAttention-2.2.0"], True),
    ("sage_3", ["SageAttention-2.2.0"], False),
    *((name, ["yunchang==0.6.4", "SageAttention-2.2.0"], True) for name in YUNCHANG_TYPES),
]


def stand_in(function):
    names, kinds = function.parameters.split(), inspect.Parameter
    named = [kinds(name, kinds.POSITIONAL_OR_KEYWORD, default=None) for name in names if name != "**kwargs"]
    signature = inspect.Signature(named + [kinds("kwargs", kinds.VAR_KEYWORD)] * ("**kwargs" in names))

    def attend(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        assert not given.get("kwargs"), "it would ignore these"
        swaps = function.heads_first and given.get("tensor_layout") != "NHD"
        q, k, v = (given[name].transpose(1, 2) if swaps else given[name] for name in names[:3])
        assert len(q) == 1 or "flashinfer" not in function.name
        if function.changes_keys:
            k -= k.mean(1, keepdim=True)
        out, lse = kernels.torch_cpu(q, k, v)
        out = out.transpose(1, 2) if swaps else out
        return (out, lse.transpose(1, 2)) if function.lse is True or given.get(function.lse) else out

    attend.__signature__ = signature
    return attend


@pytest.mark.parametrize(("name", "releases", "has_lse"), CALLS)
def test_each_call_fits_the_releases_signature_and_passes_the_check(monkeypatch, name, releases, has_lse):
    functions = {each: stand_in(each) for release in releases for each in RELEASES[release]}
    for path in {*CANDIDATES[name].modules, *(each.module for each in functions), "yunchang.kernels"}:
        monkeypatch.setitem(sys.modules, path, module := ModuleType(path))
        module.__spec__ = importlib.machinery.ModuleSpec(path, None)
    for each, function in functions.items():
        setattr(sys.modules[each.module], each.name, function)

    def select_flash_attn_impl(impl_type, stage="fwd-bwd"):
        assert stage == "fwd-only"
        (function,) = (function for each, function in functions.items() if each.name == impl_type.value)
        layout = {"tensor_layout": "NHD"} if impl_type.name.startswith("sage") else {}
        return lambda *args, **kwargs: function(*args, **layout, **kwargs)

    types = Enum("AttnType", YUNCHANG_TYPES)
    types.from_string = types.__members__.get
    vars(sys.modules["yunchang.kernels"]).update(AttnType=types, select_flash_attn_impl=select_flash_attn_impl)
    worker = KernelSelector(torch.device("cpu"))
    assert worker.problem(name, torch.float32, 64) is None
    with_lse = worker.problem(name, torch.float32, 64, needs_lse=True)
    assert with_lse == (None if has_lse else "it gives no log-sum-exp, which ring attention needs")


def test_every_librarys_kernel_is_tried():
    assert {name for name, _, _ in CALLS} == {name for name, each in CANDIDATES.items() if each.modules}


def source_of(release, folder):
    if (given := Path(os.environ.get("PARALLEL_DIT_KERNEL_SOURCES", folder), release)).is_dir():
        return given
    if "==" not in release:
        pytest.skip("this release is not a wheel: put its source in PARALLEL_DIT_KERNEL_SOURCES")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--target", folder, release]
    if subprocess.run([*command, "--retries", "0", "--timeout", "20"], capture_output=True).returncode:
        pytest.skip(f"pip cannot download {release}")
    return folder


@pytest.mark.parametrize("release", RELEASES)
def test_the_table_is_what_the_source_declares(tmp_path, release):
    source = source_of(release, tmp_path)
    for each in RELEASES[release]:
        body = ast.parse((source / each.file).read_text(encoding="utf-8")).body
        (found,) = (node.args for node in body if getattr(node, "name", None) == each.name)
        names = [argument.arg for argument in (*found.args, *found.kwonlyargs)] + ["**kwargs"] * bool(found.kwarg)
        assert names == each.parameters.split(), each.name
    if release.startswith("yunchang"):
        text = (source / "yunchang/kernels/__init__.py").read_text()
        for name, function in YUNCHANG_TYPES.items():
            assert f'{name.upper()} = "{name}"' in text
            assert function in text.partition(f"impl_type == AttnType.{name.upper()}:")[2].partition("impl_type")[0]
