"""Stock samplers, guiders and model nodes work on our MODEL, and give what they give on the stock one."""

import asyncio
import json
from dataclasses import replace

import aiohttp
import pytest

from support.cases import CASES, TOLERANCE, distance
from support.models import seeded
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

CFG = {"use_cfg_parallel": True}
PICTURE = replace(CASES["flux_dev"], shapes=((1, 16, 33, 30),))
VIDEO = CASES["wan_t2v"]


def two_models(flow):
    """As Wan 2.2 does it: one model for the high noise, another for the low."""
    shared = {"noise_seed": 3, "steps": 4}
    first = {"add_noise": "enable", "start_at_step": 0, "end_at_step": 2, "return_with_leftover_noise": "enable"}
    second = {"add_noise": "disable", "start_at_step": 2, "end_at_step": 4, "return_with_leftover_noise": "disable"}
    flow.sample("KSamplerAdvanced", **shared, **first)
    flow.model = flow.load("wan21_i2v")
    flow.sample("KSamplerAdvanced", **shared, **second)


def custom(guider):
    def build(flow):
        flow.latent = flow.add(
            "SamplerCustomAdvanced",
            noise=flow.add("RandomNoise", noise_seed=4),
            guider=guider(flow),
            sampler=flow.add("KSamplerSelect", sampler_name="dpmpp_2m"),
            sigmas=flow.add("BasicScheduler", model=flow.model, scheduler="beta", steps=3, denoise=1.0),
            latent_image=flow.latent,
        )

    return build


def three_rows(flow):
    conditions = {
        "cond1": flow.positive,
        "cond2": flow.negative,
        "negative": flow.add("ConditioningZeroOut", conditioning=flow.negative),
    }
    return flow.add(
        "DualCFGGuider", model=flow.model, cfg_conds=2.0, cfg_cond2_negative=1.5, style="regular", **conditions
    )


def area(flow):
    part = flow.add("ConditioningSetArea", conditioning=flow.negative, width=104, height=72, x=16, y=40, strength=1.0)
    flow.positive = flow.add("ConditioningCombine", conditioning_1=flow.positive, conditioning_2=part)
    flow.sample()


def patched(class_type, steps=3, **inputs):
    return lambda flow: flow.patch(class_type, **inputs).sample(steps=steps)


CACHE = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
WINDOWS = {
    "context_length": 3,
    "context_overlap": 1,
    "context_schedule": "standard_static",
    "context_stride": 1,
    "closed_loop": False,
    "fuse_method": "pyramid",
    "dim": 2,
    "freenoise": False,
    "cond_retain_index_list": "",
    "split_conds_to_windows": False,
    "latent_retain_index_list": "",
    "causal_window_fix": False,
}
GRAPHS = {
    "two_models": (CASES["wan22_i2v"], two_models),
    "basic_guider": (PICTURE, custom(lambda f: f.add("BasicGuider", model=f.model, conditioning=f.positive))),
    "cfg_guider": (
        CASES["ltx23_i2v"],
        custom(lambda f: f.add("CFGGuider", model=f.model, positive=f.positive, negative=f.negative, cfg=2.0)),
    ),
    "dual_guider": (PICTURE, custom(three_rows)),
    "area": (PICTURE, area),
    "mask": (replace(PICTURE, mask=[(seeded("mask", 1, 1, 33, 30) > 0).float()]), lambda flow: flow.sample()),
    "batch_of_three": (replace(VIDEO, shapes=((3, 16, 2, 6, 7),)), lambda flow: flow.sample()),
    "batch_of_three_at_cfg_1": (replace(VIDEO, shapes=((3, 16, 2, 6, 7),)), lambda flow: flow.sample(cfg=1.0)),
    "batch_with_audio": (
        replace(CASES["ltx23_i2v"], shapes=((2, 128, 5, 5, 7), (2, 8, 13, 16))),
        lambda flow: flow.sample(),
    ),
    "ancestral": (VIDEO, lambda flow: flow.sample(sampler_name="euler_ancestral", denoise=0.7)),
    "sampling_sd3": (VIDEO, patched("ModelSamplingSD3", shift=3.0)),
    "sampling_flux": (PICTURE, patched("ModelSamplingFlux", max_shift=1.5, base_shift=0.3, width=512, height=512)),
    "minimax_shift": (CASES["minimax_t2v"], patched("MiniMaxH3SigmaShift", shift_video=7.0, shift_audio=2.0)),
    "cfg_zero_star": (VIDEO, patched("CFGZeroStar")),
    "easy_cache": (VIDEO, patched("EasyCache", steps=6, **CACHE)),
    "context_windows": (VIDEO, patched("ContextWindowsManual", **WINDOWS)),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_graph_of_stock_nodes_gives_the_stock_result(server, graph):
    case, build = GRAPHS[graph]
    skip_unless_host_has(case.model)
    results = []
    for config in (CFG, STOCK):
        build(flow := Workflow(server, case, config))
        results.append(flow.run())
    assert distance(*results) < TOLERANCE


def test_context_windows_keep_pipefusions_stages_exact(server):
    ours, stock = (
        Workflow(server, VIDEO, config).patch("ContextWindowsManual", **WINDOWS).sample().run()
        for config in ({"pipefusion_parallel_degree": 2}, STOCK)
    )
    assert distance(ours, stock) < TOLERANCE
    assert server.status()["way"]["engine"] == "comfyui"


def test_changing_one_class_type_is_enough(server):
    flow = Workflow(server, VIDEO, STOCK).sample()
    stock = flow.run()
    del flow.nodes[str(len(flow.nodes))]
    flow.nodes[flow.model[0]]["class_type"] = "ParallelDiTLoader"
    assert distance(flow.run(), stock) < TOLERANCE
    assert server.status()["workers"]


def test_our_nodes_take_the_inputs_of_the_stock_ones(server):
    def inputs(node):
        return server.request(f"/object_info/{node}")[node]["input_order"]

    assert inputs("ParallelDiTLoader")["required"] == inputs("UNETLoader")["required"]
    assert inputs("ParallelDiTSampler")["required"] == inputs("KSampler")["required"]
    assert inputs("ParallelDiTVAELoader")["required"] == inputs("VAELoader")["required"]
    # Saved workflows store these by position.
    assert inputs("ParallelDiTConfig")["optional"][:14] == [
        "devices",
        "ulysses_degree",
        "ring_degree",
        "use_cfg_parallel",
        "attention_kernel",
        "watchdog_seconds",
        "fsdp_degree",
        "offload",
        "data_parallel_degree",
        "tensor_parallel_degree",
        "pipefusion_parallel_degree",
        "num_pipeline_patch",
        "attn_layer_num_for_pp",
        "warmup_steps",
    ]


@pytest.mark.parametrize(
    ("sampler", "config"),
    [("KSampler", CFG), ("ParallelDiTSampler", CFG), ("ParallelDiTSampler", {"pipefusion_parallel_degree": 2})],
)
def test_the_editor_gets_progress_and_previews(server, sampler, config):
    async def watch():
        steps, previews = [], 0
        url = f"http://127.0.0.1:{server.port}/ws?clientId=watcher"
        async with aiohttp.ClientSession() as session, session.ws_connect(url) as socket:
            flow = Workflow(server, VIDEO, config).sample(sampler, steps=4).queue(client_id="watcher")
            while True:
                message = await socket.receive(timeout=120)
                if message.type == aiohttp.WSMsgType.BINARY:
                    previews += 1
                    continue
                event = json.loads(message.data)
                if event["type"] == "progress":
                    steps.append((event["data"]["value"], event["data"]["max"]))
                if event["type"] in ("execution_success", "execution_error"):
                    flow.result()
                    return steps, previews

    steps, previews = asyncio.run(watch())
    assert steps == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert previews == 4
