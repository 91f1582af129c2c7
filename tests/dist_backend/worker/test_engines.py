import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.protocol import messages as m
from comfyui_parallel_dit.dist_backend.utils.envs import ADDRESS_VARIABLE
from comfyui_parallel_dit.dist_backend.worker.engines import EngineRegistry


def test_a_worker_that_an_agent_started_opens_no_engine_and_so_unpickles_nothing(monkeypatch):
    monkeypatch.setenv(ADDRESS_VARIABLE, "127.0.0.1")
    registry = EngineRegistry(None, None, None, None, None)
    handle, _ = registry.handlers()[m.OpenEngine]
    with pytest.raises(InputError, match="reached over the network"):
        handle(m.OpenEngine("model", [], torch.zeros(1, dtype=torch.uint8)))
    assert not registry.engines
