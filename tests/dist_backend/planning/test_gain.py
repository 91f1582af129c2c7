"""The advice that follows a run, and the split in plain words."""

from dataclasses import replace

import pytest

from comfyui_parallel_dit.dist_backend.planning.cost import Split
from comfyui_parallel_dit.dist_backend.planning.describe import degrees, in_words
from comfyui_parallel_dit.dist_backend.planning.gain import Sampled, best_change
from comfyui_parallel_dit.dist_backend.planning.placement import Placement
from comfyui_parallel_dit.dist_backend.planning.plan import Plan

GPUS = ("cuda:0", "cuda:1")
PLAN = Plan(GPUS, 2, automatic=True)
CALL = Sampled("wan", PLAN, Split(ulysses=2), Placement((1, 1)), could_cache=True)


@pytest.mark.parametrize(
    ("changes", "speedup", "waiting", "steps", "advice"),
    [
        ({"plan": replace(PLAN, offload="sequential")}, 1.9, 0, 4, "offload to none"),
        ({"placement": Placement((0.75, 0.75))}, 1.9, 0.5, 4, "25% of the weights"),
        ({"plan": Plan(GPUS[:1]), "split": Split()}, 1, 0, 4, "second GPU"),
        ({"split": Split()}, 1, 0, 4, "variations"),
        ({"plan": Plan(GPUS, 2)}, 1.2, 0.4, 4, "40% of the time. Set ulysses_degree to 0"),
        ({"plan": replace(PLAN, fsdp=2)}, 1.2, 0.4, 4, "fsdp_degree to 1"),
        ({}, 1.2, 0.4, 4, "exchange_8bit"),
        ({"plan": Plan(GPUS, 2)}, 0.8, 0.05, 30, "repeated on each device. Set ulysses_degree to 0"),
        ({}, 1.9, 0.05, 30, "Step Cache"),
        ({"could_cache": False}, 1.9, 0.05, 30, "sage"),
        ({"plan": replace(PLAN, kernel="sage")}, 1.9, 0.05, 4, "computed for 95%"),
        ({"plan": replace(PLAN, kernel="sage")}, None, 0.05, 4, "Time one device"),
    ],
)
def test_the_advice_is_for_the_largest_loss(changes, speedup, waiting, steps, advice):
    assert advice in best_change(replace(CALL, **changes), speedup, waiting, steps)


def test_the_words_are_for_the_split_that_ran_and_not_for_what_the_config_allows():
    four = Plan((*GPUS, "cuda:2", "cuda:3"), 4, automatic=True)
    assert in_words(four, Split(jobs=2)) == ["2 of the 4 GPUs share the work.", "2 results are made side by side."]
    assert in_words(four, Split()) == ["One GPU does all the work. The planner found that fastest."]
    assert degrees(four, Split(rows=2, ring=2)) == "batch rows 2 x ring 2"
    assert degrees(Plan(GPUS, tensor=2), Split()) == "tensor 2"
