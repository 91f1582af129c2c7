"""SamplerCustomAdvanced's variations, against the stock node at each seed."""

import pytest
import torch

from support.cases import AXES, TOLERANCE, distance
from support.comfy import PromptError
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

OURS = "ParallelDiTSamplerAdvanced"
GUIDERS = {
    "BasicGuider": lambda flow: {"conditioning": flow.positive},
    "CFGGuider": lambda flow: {"positive": flow.positive, "negative": flow.negative, "cfg": 3.0},
    "DualCFGGuider": lambda flow: (
        {"cond1": flow.positive, "cond2": flow.negative, "negative": flow.negative}
        | {"cfg_conds": 3.0, "cfg_cond2_negative": 2.0, "style": "regular"}
    ),
    "TestGuiderWithMemory": lambda flow: {"positive": flow.positive, "negative": flow.negative},
}


def sampled(flow, node, seed, guider="CFGGuider", sampler="euler_ancestral", output=0, noise=None, **more):
    links = {
        "noise": flow.add(noise) if noise else flow.add("RandomNoise", noise_seed=seed),
        "guider": flow.add(guider, model=flow.model, **GUIDERS[guider](flow)),
        "sampler": flow.add("KSamplerSelect", sampler_name=sampler),
        # It stops short of the end, so that the two outputs differ.
        "sigmas": flow.add("ManualSigmas", sigmas="1.0, 0.8, 0.5, 0.3"),
    }
    flow.latent = [flow.add(node, latent_image=flow.latent, **links, **more)[0], output]
    return flow.run()


def check(server, config, case="wan_t2v", variations=2, **options):
    ours = sampled(Workflow(server, case, config), OURS, 8, variations=variations, **options)
    status, seeds = server.status(), range(8, 8 + variations)
    singles = [sampled(Workflow(server, case, STOCK), "SamplerCustomAdvanced", seed, **options) for seed in seeds]
    assert distance(ours, [torch.cat(stream) for stream in zip(*singles, strict=True)]) < TOLERANCE
    return status


@pytest.mark.parametrize(
    ("case", "guider", "output"),
    [("wan_t2v", "CFGGuider", 0), ("flux_dev", "BasicGuider", 1), ("ltx23_i2v", "DualCFGGuider", 0)],
)
def test_variations_run_side_by_side_and_each_is_the_stock_nodes_for_its_seed(server, case, guider, output):
    skip_unless_host_has(case)
    assert check(server, AXES["data"], case, guider=guider, output=output)["split"]["teams"] == 2


def test_the_planner_gives_each_variation_a_whole_replica_and_an_odd_one_still_runs(server):
    assert check(server, {"devices": "0,1"}, variations=4)["split"]["teams"] == 2
    check(server, {"devices": "0,1"}, variations=3, sampler="dpmpp_2m_sde")


def test_a_stock_model_makes_its_variations_one_after_another(server):
    check(server, STOCK)


def test_another_packs_guider_may_keep_state_so_its_variations_take_turns(server):
    assert check(server, AXES["data"], guider="TestGuiderWithMemory")["split"]["teams"] == 1
    assert "another pack's guider or sampler" in server.log()


def test_noise_that_ignores_its_seed_is_refused_and_not_copied(server):
    with pytest.raises(PromptError, match=r"FixedNoise stays the same.* Use RandomNoise"):
        sampled(Workflow(server, "wan_t2v", {}), OURS, 0, noise="TestFixedNoise", variations=2)
