"""Real workers against what ComfyUI's stock model returned. Needs no ComfyUI."""

import pytest
import torch

from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import make_plan
from comfyui_parallel_dit.dist_backend.pool import ModelSpec
from support import recordings
from support.cases import CASES, SPLITS, TOLERANCE, distance


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("split", SPLITS)
def test_workers_return_what_the_stock_model_returned(pool, model_file, split, case):
    recording = recordings.load(case)
    plan = make_plan(ParallelConfig("cpu", **SPLITS[split]))
    ours = recordings.replay(pool, ModelSpec.of(model_file(CASES[case].model)), plan, recording)
    assert distance(ours, recording["output"]) < TOLERANCE


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.has_bf16])
def test_bf16_is_about_as_close_to_fp32_as_stocks(pool, model_file, case):
    recording = recordings.load(case)
    plan = make_plan(ParallelConfig("cpu", **SPLITS["ulysses2_ring2"]))
    ours = recordings.replay(pool, ModelSpec.of(model_file(CASES[case].model), torch.bfloat16), plan, recording)
    assert distance(ours, recording["output"]) <= 1.5 * recording["bf16_distance"]
