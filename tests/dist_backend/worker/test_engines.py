"""What a worker that an agent has started takes from its client."""

import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.protocol import messages as m
from comfyui_parallel_dit.dist_backend.utils.envs import ADDRESS_VARIABLE, COMFYUI_VARIABLE
from comfyui_parallel_dit.worker_main import open_engine


@pytest.mark.parametrize(
    ("adapter", "has_comfyui", "message"),
    [
        ("comfyui mirror", True, "takes only plain data"),
        ("comfyui model", False, r"127\.0\.0\.1 has no ComfyUI. Give its worker command --comfyui"),
        ("comfyui vae", True, "has another version of ComfyUI"),
    ],
)
def test_it_unpickles_nothing_and_imports_only_its_own_comfyui(monkeypatch, tmp_path, adapter, has_comfyui, message):
    monkeypatch.setenv(ADDRESS_VARIABLE, "127.0.0.1")
    monkeypatch.setenv(COMFYUI_VARIABLE, str(tmp_path) * has_comfyui)
    settings = {"path": [str(tmp_path)], "flags": {}, "digest": "the client's"}
    with pytest.raises(InputError, match=message):
        open_engine(torch.device("cpu"), m.OpenEngine("model", adapter, None, settings))
