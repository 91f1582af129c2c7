"""Compiled blocks on real workers."""

import logging
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.accel.compile_cache import CompileCache
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.approximations import Approximations
from comfyui_parallel_dit.dist_backend.planning.config import CACHE_VARIABLE
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from support.cases import TOLERANCE, distance
from support.tiny import TINY

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
TWO = Plan(("cpu",) * 2, 2, compile="inductor")


@pytest.mark.rotating("models under Inductor")
@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("plan", [TWO, replace(TWO, ulysses=1, tensor=2)], ids=str)
def test_a_model_compiles_once_and_is_exact(pool, tiny, name, plan):
    graphs = []
    for _ in range(2):
        # Tensor parallel learns the heads in the first call, so a kind with one block is replayed only in the third.
        assert distance(tiny(name).run(pool, plan, drift=(0, 0, 0)), [tiny(name).expected] * 3) < TOLERANCE
        graphs.append(pool.status()["workers"][0]["compiled_graphs"])
    assert graphs[0] == graphs[1] > 0


@pytest.mark.rotating("Inductor")
@pytest.mark.slow
@needs_compiler
def test_compiled_blocks_with_a_step_cache_and_pipefusion(pool, wan):
    for plan, cache in ((TWO, Approximations(first_block=0.1)), (replace(TWO, ulysses=1, stages=2), None)):
        ours, plain = (
            wan.run(pool, each, None, lambda step, c=cache: c) for each in (plan, replace(plan, compile=None))
        )
        assert distance(ours, plain) < TOLERANCE


@pytest.mark.rotating("Inductor")
@pytest.mark.slow
@needs_compiler
def test_new_workers_take_the_code_from_the_disk_unless_it_is_damaged(wan, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))

    def start():
        with Pool() as pool:
            # A compile takes longer than this, and the watchdog must let it.
            assert wan.error(pool, Plan(("cpu",), compile="inductor", patience=5)) < TOLERANCE
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")}

    built = start()
    assert built
    assert start() == built
    assert "Rebuilding" not in caplog.text
    for path in built:
        path.write_bytes(path.read_bytes()[:1000])
    assert start() != built
    assert "Rebuilding" in caplog.text


@pytest.mark.rotating("Inductor")
@pytest.mark.slow
def test_without_a_compiler_the_blocks_run_uncompiled_and_the_status_says_why(wan, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    with Pool() as pool:
        assert wan.error(pool, TWO) < TOLERANCE
        assert "a C++ compiler on the CPU" in wan.left_out(pool)["TorchCompileModel"]


@pytest.mark.parametrize("damage", [None, "changed", "unfinished", "no manifest", "another torch"])
def test_the_cache_is_kept_only_if_it_is_as_it_was_left(tmp_path, monkeypatch, caplog, damage):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    cache, code = CompileCache(0), tmp_path / "compiled" / "0" / "kernel.so"
    code.parent.mkdir()
    code.write_text("code")
    cache.seal()
    # Another server's worker gets a folder of its own.
    assert CompileCache(0)._folder.name == "1"
    del cache
    {
        None: lambda: None,
        "changed": lambda: code.write_text("coda"),
        "unfinished": code.with_name("half.so").touch,
        "no manifest": (tmp_path / "compiled" / "0.json").unlink,
        "another torch": lambda: monkeypatch.setattr(torch, "__version__", "9"),
    }[damage]()
    with caplog.at_level(logging.WARNING):
        CompileCache(0)
    assert code.exists() == ("Rebuilding" not in caplog.text) == (damage is None)


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_cache_folder_that_cannot_be_used_is_passed_over_with_a_warning(tmp_path, monkeypatch, caplog, fault):
    (tmp_path / "not a folder").touch()
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / fault))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "torch's own")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    CompileCache(0).seal()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == "torch's own"
    assert caplog.text.count(f"set {CACHE_VARIABLE} to another folder") == 1


@pytest.mark.rotating("Inductor")
@pytest.mark.slow
@needs_compiler
def test_a_disk_that_fills_during_a_compile_leaves_the_blocks_uncompiled(wan, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *" -o "*) echo "No space left on device"; exit 1;; esac\nexec g++ "$@"'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setenv("CXX", str(compiler))
    with Pool() as pool:
        assert wan.error(pool, TWO) < TOLERANCE
        assert "Inductor failed" in wan.left_out(pool)["TorchCompileModel"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compile": "tvm"}, "inductor or cudagraphs"),
        ({"compile": "cudagraphs", "ulysses": 1, "stages": 2}, "PipeFusion"),
    ],
)
def test_what_cannot_be_compiled_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        replace(TWO, **changes)
