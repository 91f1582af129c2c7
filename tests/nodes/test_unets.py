"""U-Nets, which the workers share out by batch rows and samplings."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from support.architectures import architecture_file, flow
from support.cases import AXES, TOLERANCE, distance
from support.model_nodes import UNET
from support.nodes import control, loader
from support.workflow import STOCK

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}
CONTROL_NET = {"num_res_blocks": [1, 1], "channel_mult": [1, 2], "transformer_depth": [1, 0]}


def check(server, config, change=lambda flow: None, **sampling):
    ours, stock = (UNET(server, each) for each in (config, STOCK))
    for each in (ours, stock):
        change(each)
        each.sample(**sampling)
    expected = stock.run()
    assert all(distance(each, expected) < TOLERANCE for each in ours.twice())
    status = server.status()
    assert status["way"]["engine"] == "comfyui"
    return status


@pytest.mark.parametrize("config", [TWO, AXES["cfg"], {"ulysses_degree": 3}], ids=str)
def test_the_prompt_and_the_negative_prompt_go_to_a_worker_each(server, config):
    status = check(server, config)
    assert status["split"]["text"] == "batch rows 2" and status["way"]["gathered_for"] == []


def test_one_row_takes_one_worker_and_a_setting_that_cannot_apply_is_named(server):
    status = check(server, TWO | {"fsdp_degree": 2}, cfg=1.0)
    assert status["split"]["text"] == "one worker"
    assert all("U-Net" in status["way"]["left_out"][name] for name in ("ulysses_degree", "fsdp_degree"))


def test_a_batch_is_shared_out_unevenly_and_apply_takes_a_unet(server):
    def change(flow):
        flow.latent = flow.add("RepeatLatentBatch", samples=flow.latent, amount=3)

    assert check(server, TWO, change, cfg=1.0)["split"]["rows"] == 2
    ours, stock = UNET(server, STOCK).apply(TWO), UNET(server, STOCK)
    assert distance(*(each.sample().run() for each in (stock, ours))) < TOLERANCE
    assert server.status()["split"]["rows"] == 2


def with_control(flow):
    control(flow, [loader(flow, "unet", CONTROL_NET), 1])


def test_two_controlnets_run_on_the_workers(server):
    server.request("/free", {"unload_models": True})
    status = check(server, TWO, lambda flow: (with_control(flow), with_control(flow)))
    assert status["way"]["gathered_for"] == [] and server.ask("TestLoadedBytes") == [0] * 4


def test_variations_with_a_controlnet_run_side_by_side(server):
    def sampled(config, *args, **changes):
        with_control(each := UNET(server, config))
        return each.sample(*args, **changes).run()[0]

    expected = torch.cat([sampled(STOCK, seed=seed) for seed in (5, 6)])
    assert distance([sampled(TWO, "ParallelDiTSampler", variations=2)], [expected]) < TOLERANCE
    assert server.status()["split"]["teams"] == 2


def test_a_checkpoints_own_keys_say_what_its_model_predicts(server):
    with safe_open(server.models / architecture_file(server, "SDXL"), "pt") as file:
        tensors, metadata = (
            {f"model.diffusion_model.{name}": file.get_tensor(name) for name in file.offset_keys()},
            file.metadata(),
        )
    results = {}
    for name, marks in (("plain", ()), ("marked", ("v_pred", "ztsnr"))):
        path = server.folder / "models" / "checkpoints" / f"sdxl_{name}.safetensors"
        save_file(tensors | {each: torch.zeros(0) for each in marks}, path, metadata)
        for node in ("CheckpointLoaderSimple", "ParallelDiTCheckpointLoader"):
            each = flow(server, "SDXL", STOCK)
            each.model = each.add(
                node, ckpt_name=path.name, **{"config": each.add_config(TWO)} if "DiT" in node else {}
            )
            results.setdefault(name, []).append(each.sample().run())
    assert all(distance(*each) < TOLERANCE for each in results.values())
    assert distance(results["plain"][0], results["marked"][0]) > 0.1
