"""An attention that the hooks cannot split is an error, never a wrong result."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention.choice import KernelSelector
from comfyui_parallel_dit.dist_backend.parallel.group import Group
from comfyui_parallel_dit.dist_backend.parallel.mesh import ParallelGroups
from comfyui_parallel_dit.dist_backend.parallel.stats import CommStats
from comfyui_parallel_dit.dist_backend.planning.cost import Split
from comfyui_parallel_dit.dist_backend.protocol.messages import Execute
from comfyui_parallel_dit.dist_backend.weights.files import read_header
from comfyui_parallel_dit.dist_backend.worker.loader import Dtypes, build_model
from comfyui_parallel_dit.dist_backend.worker.model_runner import ModelRunner
from support import recordings


def run_alone(model_file, change):
    cpu, stats = torch.device("cpu"), CommStats()
    parts = build_model(read_header(str(model_file("wan_t2v"))), Dtypes(torch.float32, torch.float32), cpu)
    parts.store.place(1, None, 1.0, lambda place: None)
    parts = replace(parts, family=change(parts.family, parts.module) or parts.family)
    alone = Group(None, stats)
    mesh = SimpleNamespace(
        world=alone, stats=stats, arranged=lambda *shape: ParallelGroups(alone, 0, *[alone] * 5, True, alone, alone)
    )
    call = Execute("", [recordings.load("wan_t2v")["inputs"]], Split())
    ModelRunner(parts, KernelSelector(cpu), lambda place, peers: True, None).run(
        call, lambda value, device: value, mesh, print
    )


def test_an_attention_that_a_family_does_not_list_is_an_error(model_file):
    with pytest.raises(RuntimeError, match="its record does not list"):
        run_alone(model_file, lambda family, module: replace(family, attention={}))


def test_an_attention_that_escapes_interception_is_an_error(model_file):
    with pytest.raises(RuntimeError, match=r"blocks.1.attn1 attended without"):
        run_alone(model_file, lambda family, module: module.blocks[1].attn1.set_processor(lambda attn, x, *rest: x))
