"""Data parallel, tensor parallel and PipeFusion through a real server."""

from dataclasses import replace

import pytest
import torch

from support.cases import AXES, CASES, MOST_USED, TOLERANCE, distance
from support.comfy import PromptError, wait_until
from support.models import seeded
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

DATA, STAGES = AXES["data"], AXES["pipefusion"] | {"num_pipeline_patch": 3}
OURS = "ParallelDiTSampler"


def one_by_one(build, seeds):
    singles = [build(seed).run() for seed in seeds]
    return [torch.cat(stream) for stream in zip(*singles, strict=True)]


@pytest.mark.parametrize(
    ("case", "sampler"),
    [
        *((case, "euler_ancestral") for case in MOST_USED),
        *(("wan_t2v", sampler) for sampler in ("dpmpp_2m_sde", "dpmpp_sde", "ddpm", "ddim", "uni_pc")),
    ],
)
def test_variations_run_side_by_side_and_each_is_ksamplers_for_its_seed(server, case, sampler):
    skip_unless_host_has(case)
    ours = Workflow(server, case, DATA).sample(OURS, seed=8, variations=2, sampler_name=sampler).run()
    assert server.status()["split"]["teams"] == 2
    stock = one_by_one(lambda seed: Workflow(server, case, STOCK).sample(seed=seed, sampler_name=sampler), (8, 9))
    assert distance(ours, stock) < TOLERANCE


@pytest.mark.parametrize("config", [DATA, {}], ids=["data", "planned"])
def test_a_list_of_prompts_of_different_lengths_with_an_odd_number_of_variations(server, config):
    def flow(config):
        made = Workflow(server, "flux_schnell", config)
        made.positive = made.add("TestPromptList", first=made.positive, second=made.negative)
        return made

    def batched(made):
        made.latent = made.add("TestBatchList", latent=made.latent)
        return made

    (ours,) = batched(flow(config).sample(OURS, seed=1, variations=3)).run()
    (stock,) = one_by_one(lambda seed: batched(flow(STOCK).sample(seed=seed)), (1, 2, 3))
    assert distance(ours, stock[[0, 2, 4, 1, 3, 5]]) < TOLERANCE


def test_a_hook_with_a_memory_makes_variations_take_turns(server):
    def flow(config):
        return Workflow(server, "wan_t2v", config).patch("APG", eta=1.0, norm_threshold=5.0, momentum=-0.7)

    ours = flow(DATA).sample(OURS, seed=8, variations=2).run()
    assert distance(ours, one_by_one(lambda seed: flow(STOCK).sample(seed=seed), (8, 9))) < TOLERANCE
    assert "one sampling at a time" in server.log()


def test_a_cancel_ends_every_variation_and_the_next_prompt_runs(server):
    first = Workflow(server, "wan_t2v", DATA).sample(OURS, variations=2).run()
    workers, flow = server.pids(), Workflow(server, "wan_t2v", DATA).sample(OURS, variations=2, steps=5000).queue()
    wait_until(lambda: server.status()["state"] == "running")
    server.request("/interrupt", {})
    with pytest.raises(PromptError, match="interrupted"):
        flow.result()
    assert distance(Workflow(server, "wan_t2v", DATA).sample(OURS, variations=2).run(), first) == 0
    assert server.pids() == workers


def test_a_batch_of_three_under_a_stock_sampler(server):
    case = replace(CASES["wan_t2v"], shapes=((3, 16, 2, 9, 6),))
    ours, stock = (Workflow(server, case, each).sample(cfg=1.0).run() for each in (DATA, STOCK))
    assert distance(ours, stock) < TOLERANCE and server.status()["split"]["rows"] == 2


@pytest.mark.sampled
@pytest.mark.parametrize("node", ["KSampler", OURS])
@pytest.mark.parametrize("case", MOST_USED)
def test_pipefusion_is_exact_in_its_warm_up_and_near_after_it(server, case, node):
    skip_unless_host_has(case)
    stock = Workflow(server, case, STOCK).sample().run()
    exact, lossy = (Workflow(server, case, STAGES | {"warmup_steps": steps}).sample(node).run() for steps in (3, 2))
    assert distance(exact, stock) < TOLERANCE < distance(lossy, stock) < 0.5


def test_pipefusion_keeps_area_prompts_apart_and_repeats_itself(server):
    def run(node, config=STAGES):
        flow = Workflow(server, "flux_dev", config)
        area = flow.add("ConditioningSetArea", conditioning=flow.negative, width=64, height=64, x=16, y=0, strength=1.0)
        flow.positive = flow.add("ConditioningCombine", conditioning_1=flow.positive, conditioning_2=area)
        return flow.sample(node).run()

    first = run("KSampler")
    Workflow(
        server, replace(CASES["flux_dev"], extras={"pooled_output": seeded("other", 1, 32)}), STAGES
    ).sample().run()
    assert distance(run(OURS), first) == 0


@pytest.mark.rotating("more processes")
def test_full_pipelines_side_by_side(server):
    alone = one_by_one(lambda seed: Workflow(server, "flux_schnell", STAGES).sample(seed=seed), (8, 9))
    ours = Workflow(server, "flux_schnell", STAGES | DATA).sample(OURS, seed=8, variations=2).run()
    assert distance(ours, alone) < TOLERANCE and server.status()["split"]["teams"] == 2
