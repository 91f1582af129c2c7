"""The workers have what stock has, and what they cannot run falls back to stock, with a warning or an error."""

from dataclasses import replace

import pytest
import torch

from support.cases import AXES, CASES, PICTURE, POOLED, TOLERANCE, distance
from support.comfy import PromptError
from support.loras import flux_control, lora
from support.models import seeded, weights, write_model
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

TWO = AXES["ulysses"]
PATCH = "TestBlockClosure"


@pytest.fixture
def check(server):
    def compare(build, config=TWO, engine="comfyui", case="wan_t2v", tolerance=TOLERANCE, **options):
        stock = build(Workflow(server, case, STOCK, **options))
        expected = stock.settled() if options else stock.run()
        ours = build(Workflow(server, case, config, **options))
        for _ in range(2 if engine == "stock" else 1):
            assert distance(ours.again(), expected) < tolerance
        status = server.status()
        assert status["way"]["engine"] == engine, status["way"]
        return status

    return compare


def patched(flow):
    return flow.patch(PATCH).sample()


@pytest.mark.parametrize("axis", AXES)
def test_every_axis_gives_stocks_result(check, axis):
    status = check(patched, AXES[axis], case=replace(CASES["wan_t2v"], shapes=((2, 16, 3, 10, 14),)))
    degrees = {"data": ["rows"], "cfg": ["rows"], "ring": ["ring"], "ulysses": ["ulysses"]}
    if axis != "tensor":
        assert 2 in (status["split"][each] for each in degrees.get(axis, ["rows", "ring", "ulysses"]))
        assert status["way"]["gathers_in_a_block"] == 0
    assert ("PipeFusion" in status["way"]["left_out"]) == (axis == "pipefusion")
    assert all(worker["sent_bytes"] for worker in status["workers"])


@pytest.mark.rotating("more processes")
def test_batch_rows_and_tokens_are_shared_out_together(check):
    split = check(patched, TWO | AXES["cfg"])["split"]
    assert (split["rows"], split["ulysses"]) == (2, 2)


def test_variations_run_side_by_side(server):
    one, two = (Workflow(server, "wan_t2v", STOCK).sample(seed=seed).run()[0] for seed in (5, 6))
    both = Workflow(server, "wan_t2v", STOCK).apply(AXES["data"]).sample("ParallelDiTSampler", variations=2).run()
    assert distance(both, [torch.cat([one, two])]) < TOLERANCE
    assert server.status()["split"]["teams"] == 2


@pytest.mark.parametrize(("stored", "asked"), [(torch.bfloat16, "default"), (torch.float32, "fp8_e4m3fn")])
def test_weights_are_converted_as_stock_loads_them(server, check, stored, asked):
    tensors = {name: each.to(stored) for name, each in weights("wan_t2v").items()}
    file, name = (
        write_model("wan_t2v", server.models / f"engine_{asked}.safetensors", tensors).name,
        server.lora_file(lora("wan_t2v")),
    )
    options = {"file": file, "weight_dtype": asked}
    check(lambda flow: patched(flow.lora(name).in_fp32()), **options)
    check(lambda flow: flow.lora(name).in_fp32().patch("TestHoldsLock").sample(), engine="stock", **options)
    # After a run as stock, the weights are known to be the file's again.
    check(lambda flow: flow.in_fp32().sample(), **options)


def test_a_lora_that_widens_the_input(server, check):
    name = server.lora_file(flux_control())
    case = replace(CASES["flux_dev"], extras=POOLED | {"concat_latent_image": seeded("edges", *PICTURE)})
    check(lambda flow: flow.lora(name).patch("TestAttentionClosures").sample(), case=case)


def test_offloaded_weights_take_no_room_on_the_device(server, check):
    name = server.lora_file(lora("wan_t2v"))
    whole = check(lambda flow: patched(flow.lora(name)))["models"][-1]
    offloaded = check(lambda flow: patched(flow.lora(name)), TWO | {"offload": "sequential"})["models"][-1]
    assert offloaded["weight_bytes"] < 0.1 * whole["weight_bytes"]


def test_a_patch_changes_and_no_weight_is_loaded_again(server):
    def run(node):
        Workflow(server, "wan_t2v", TWO).patch(node).sample().run()
        return server.log().count("Parallel DiT: loaded")

    # The first run of each is checked against stock, for which the workers give up their weights.
    *_, one, other = (run(node) for node in (PATCH, "TestBlockDrawsNoise") * 2)
    assert one == other


def test_another_packs_kernel_gets_all_the_tokens_of_some_heads(check):
    for config in (TWO, AXES["ring"]):
        assert check(lambda flow: flow.patch("TestOwnKernel").sample(), config)["way"]["gathers_in_a_block"] == 0


def test_keys_and_values_can_be_gathered(check):
    status = check(
        lambda flow: flow.patch("TestAttentionClosures").sample(), TWO | {"exchange": "keys"}, case="flux_dev"
    )
    assert status["split"]["exchange"] == "keys"


def test_a_chunked_feed_forward_and_a_choice_of_kernel_keep_the_sharding(check):
    def build(flow):
        return (
            flow.patch("TestChunkedFeedForward").patch("ModelAttentionBackend", attention="pytorch attention").sample()
        )

    assert check(build, TWO | {"fsdp_degree": 2})["models"][-1]["fsdp"] == 2


def test_the_stock_model_and_its_parallel_clone_take_turns(server):
    def run(config):
        flow = Workflow(server, "wan_t2v", STOCK).lora(name)
        stock = flow.sample().model
        (flow.apply(config) if config else flow).lora(name, 0.5).sample(denoise=0.7)
        return flow.sample(model=stock, denoise=0.5).run()

    name = server.lora_file(lora("wan_t2v"))
    assert distance(run(TWO), run(STOCK)) < TOLERANCE


def test_apply_after_a_loader_that_cannot_load_its_model_again(server):
    def flow():
        return Workflow(server, "wan_t2v", STOCK).patch("TestForgetLoader")

    expected = flow().sample().run()
    assert all(distance(each, expected) < TOLERANCE for each in flow().apply(TWO).sample().twice())
    assert server.status()["way"]["engine"] == "comfyui"


def test_the_planner_leaves_to_stock_what_gathers_would_slow_down(check, cpu_server):
    """On CPU workers, since the rates of virtual GPUs mean nothing."""
    assert check(lambda flow: flow.patch("TestGatherEverywhere").sample())["way"]["gathers_in_a_block"] == 20
    flows = (
        Workflow(cpu_server, "wan_t2v", each).patch("TestGatherEverywhere") for each in (STOCK, {"devices": "cpu"})
    )
    cpu_server.ask("TestSlowLink")
    assert distance(*(each.sample(cfg=1.0).run() for each in flows)) < TOLERANCE
    cpu_server.ask("TestUndoPatches")
    way = cpu_server.status()["way"]
    assert way["engine"] == "stock" and "20 time(s) in each block, for aten::sort" in way["reason"]


def test_with_several_rows_such_a_model_is_shared_out_by_those(cpu_server):
    """Three rows do not divide, so the first call shares out the tokens."""
    case, start = replace(CASES["wan_t2v"], shapes=((3, 16, 3, 10, 14),)), len(cpu_server.log())
    flows = (Workflow(cpu_server, case, each).patch("TestGatherEverywhere") for each in (STOCK, {"devices": "cpu"}))
    cpu_server.ask("TestSlowLink")
    assert distance(*(each.sample(cfg=1.0).run() for each in flows)) < TOLERANCE
    cpu_server.ask("TestUndoPatches")
    status = cpu_server.status()
    assert (status["way"]["engine"], status["split"]["ulysses"], status["split"]["ring"]) == ("comfyui", 1, 1)
    assert "is shared out by rows" in cpu_server.log()[start:]


def test_the_workers_give_up_their_memory_for_stock(server, check):
    Workflow(server, "wan_t2v", TWO).sample().run()
    assert any(model["weight_bytes"] for model in server.status()["models"])
    status = check(lambda flow: flow.sample().patch("TestHoldsLock").sample(denoise=0.5), engine="stock")
    assert not any(model["weight_bytes"] for model in status["models"])


@pytest.mark.parametrize("folder", ["diffusion_models", "checkpoints"])
def test_a_pickled_file_runs_as_stock(server, folder):
    tensors = {f"model.diffusion_model.{name}": each for name, each in weights("wan_t2v").items()}
    torch.save({"state_dict": tensors}, server.folder / "models" / folder / "old.ckpt")
    flow = Workflow(server, "wan_t2v", TWO, file="old.ckpt")
    if folder == "checkpoints":
        flow.model = flow.add("ParallelDiTCheckpointLoader", ckpt_name="old.ckpt")
    assert distance(flow.sample().run(), Workflow(server, "wan_t2v", STOCK).sample().run()) < TOLERANCE
    assert "a pickled file" in server.status()["way"]["reason"]


def test_a_strict_config_makes_the_fallback_an_error(server, check):
    strict = TWO | {"strict": True}
    with pytest.raises(PromptError, match=r"thread's lock.* comes from TestHoldsLock \(node 4\).*turn off strict"):
        Workflow(server, "wan_t2v", strict).patch("TestHoldsLock").sample().run()
    check(patched, strict)


@pytest.mark.parametrize(
    ("case", "extras"),
    [
        ("z_image", {"reference_latents": [seeded("more", 1, 16, 4, 4)]}),
        ("flux_dev", {"attention_mask": seeded("bias", 1, 6, 6), "attention_mask_img_shape": (1, 1)}),
    ],
)
def test_references_and_a_bias_on_the_scores(check, case, extras):
    case = replace(CASES[case], extras=CASES[case].extras | extras, text_tokens=(5, 5))
    check(lambda flow: flow.sample(cfg=1.0), case=case)


@pytest.mark.rotating("more processes")
def test_what_a_patch_keeps_in_the_workers_outlives_them(server):
    def run(config):
        flow = Workflow(server, "wan_t2v", config).patch("TestRemembers", tag=server.new_name())
        sampler = flow.sample().latent[0]
        flow.run()
        server.request("/parallel_dit/release", {})
        flow.nodes[sampler]["inputs"]["seed"] = 6
        flow.prompt = server.queue(flow.nodes)
        return flow.result()

    expected = run(STOCK)
    assert distance(run(TWO), expected) < TOLERANCE
    assert server.status()["way"]["engine"] == "comfyui"


def test_a_fallback_in_mid_call_keeps_that_calls_hook_lora(server, check):
    name = server.lora_file(lora("wan_t2v"))

    def build(flow):
        hooks = flow.add("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
        settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        flow.positive = flow.add("ConditioningSetProperties", cond_NEW=flow.positive, **settings)
        return flow.patch("TestHoldsLock").sample(cfg=1.0)

    check(build, engine="stock")


def test_a_sampler_may_load_another_clone_between_calls(server, check):
    name = server.lora_file(lora("wan_t2v"))

    def build(flow):
        plain = flow.model
        return flow.lora(name).patch("TestSwitchClones", other=plain).sample()

    check(build)
