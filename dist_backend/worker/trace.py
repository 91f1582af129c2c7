"""Recording one request with torch's profiler."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def traced(work: Callable[[], Any], on_gpu: bool) -> tuple[Any, torch.Tensor]:
    """The result, and the bytes of a Chrome trace."""
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        result = work()
    with tempfile.TemporaryDirectory(prefix="parallel-dit-") as folder:
        profiler.export_chrome_trace(str(path := Path(folder) / "trace.json"))
        return result, torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
