import math

import pytest
import torch

from comfyui_parallel_dit.dist_backend.parallel.group import Group
from comfyui_parallel_dit.dist_backend.parallel.stats import CommStats
from comfyui_parallel_dit.dist_backend.worker import probes
from comfyui_parallel_dit.dist_backend.worker.device import Device


@pytest.mark.parametrize(
    ("enough_seconds", "free_bytes", "tokens"),
    [(0, math.inf, 1536), (math.inf, 3e8, 4096), (math.inf, 1e8, 1536)],
    ids=["slow", "fast", "fast and full"],
)
def test_the_probes_grow_only_while_the_device_is_fast_and_has_room(monkeypatch, enough_seconds, free_bytes, tokens):
    def kernel(q, k, v):
        raise InterruptedError(q.shape[1])

    monkeypatch.setattr(probes, "_ENOUGH_SECONDS", enough_seconds)
    monkeypatch.setattr(Device, "free_bytes", lambda device, workers: free_bytes)
    with pytest.raises(InterruptedError, match=f"^{tokens}$"):
        probes.measure_rates(Group(None, CommStats()), Device("cpu"), kernel, torch.float32, 1)
