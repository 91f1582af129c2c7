"""LoRAs through the stock loader nodes."""

from dataclasses import replace

import psutil
import pytest
import torch

from support.cases import AXES, CASES, PICTURE, POOLED, TOLERANCE, distance
from support.loras import KINDS, flux_control, flux_in_diffusers_names, lora, on_small_weights
from support.models import seeded
from support.quantised import write_quantised
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

WHOLE, SHARDED = {"ulysses_degree": 2}, {"ulysses_degree": 2, "fsdp_degree": 2}
QKV = "double_blocks.0.img_attn.qkv"


@pytest.fixture(scope="module")
def quantised(server):
    write_quantised("flux_dev", "fp8", path := server.models / "patched_fp8.safetensors")
    return path.name


def flow_of(server, case, config, *loras, file=None):
    flow = Workflow(server, case, config, file)
    for name, strength in loras:
        flow.lora(name, strength)
    return (flow.in_fp32() if file else flow).sample(steps=2)


def run(*arguments, **options):
    return flow_of(*arguments, **options).run()


def check(server, case, *loras, file=None, config=SHARDED):
    named = [(server.lora_file(tensors), strength) for tensors, strength in loras]
    stock = flow_of(server, case, STOCK, *named, file=file).settled()
    assert distance(run(server, case, config, *named, file=file), stock) < TOLERANCE
    assert distance(run(server, case, STOCK, *named[:-1], file=file), stock) > 100 * TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_merged_into_shards(server, kind):
    check(server, "flux_dev", (lora("flux_dev", kind), 0.7))


@pytest.mark.parametrize("kind", ["kohya", "dora", "dora_by_column", "lokr", "boft", "diff"])
def test_each_kind_on_quantised_shards(server, quantised, kind):
    check(server, "flux_dev", (lora("flux_dev", kind), 0.7), file=quantised)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["peft", "dora", "lokr"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "fp8"])
def test_on_some_rows_of_a_fused_layer(server, quantised, packed, kind):
    check(server, "flux_dev", (flux_in_diffusers_names(kind), 1.0), file=quantised if packed else None)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["dora", "dora_by_column", "loha", "glora", "boft"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "fp8"])
def test_on_layers_cut_by_tensor_parallel(server, quantised, packed, kind):
    loras = (flux_in_diffusers_names(), 1.0), (lora("flux_dev", kind), 0.7)
    check(server, "flux_dev", *loras, file=quantised if packed else None, config=AXES["tensor"])


@pytest.mark.parametrize("offload", ["none", "model", "sequential"])
def test_stacked_in_order(server, offload):
    loras = (lora("flux_dev"), 0.8), (lora("flux_dev", "dora", "second"), 0.5), (lora("flux_dev", "loha"), -0.4)
    check(server, "flux_dev", *loras, config=WHOLE | {"offload": offload})


@pytest.mark.parametrize("case", ["wan21_flf", "flux_dev", "minimax_keyframes", "ltx23_i2v"])
def test_each_model_with_its_text_layers_norms_and_tables(server, case):
    skip_unless_host_has(case)
    check(server, case, (lora(CASES[case].model), 0.6), (on_small_weights(CASES[case].model), 0.5))


def test_a_lora_that_widens_the_input_and_then_its_removal(server):
    case = replace(CASES["flux_dev"], extras=POOLED | {"concat_latent_image": seeded("edges", *PICTURE)})
    check(server, case, (flux_control(), 1.0))
    both = server.lora_file(flux_control()), 1.0
    run(server, case, SHARDED, both)
    assert distance(run(server, case, SHARDED), run(server, case, STOCK)) < TOLERANCE


@pytest.mark.parametrize("config", [WHOLE, SHARDED], ids=["whole", "sharded"])
def test_a_change_reads_only_the_weights_that_it_touches_and_never_drifts(server, config):
    # Other shares would change the order of a sum.
    config = config | {"share_by_speed": False}
    name = server.lora_file(lora("flux_dev", only="double_blocks.1.img_attn.proj"))
    plain, first = run(server, "flux_dev", config), run(server, "flux_dev", config, (name, 1.0))
    workers = [psutil.Process(pid) for pid in server.pids()]
    for strength in (0.3, -2.0, 1e-3):
        before = [worker.io_counters().read_chars for worker in workers]
        assert not torch.equal(run(server, "flux_dev", config, (name, strength))[0], first[0])
        read = [worker.io_counters().read_chars - was for worker, was in zip(workers, before, strict=True)]
        # The layer is 131 kB of a 14 MB file. The rest is the calls' inputs.
        assert max(read) < 400_000
    assert torch.equal(run(server, "flux_dev", config, (name, 1.0))[0], first[0])
    assert torch.equal(run(server, "flux_dev", config)[0], plain[0])
    assert server.pids() == [worker.pid for worker in workers]


def test_two_branches_of_one_graph_have_their_own_loras(server):
    names = [server.lora_file(lora("flux_dev", variant=variant)) for variant in "ab"]

    def three_in_a_row(config):
        flow = Workflow(server, "flux_dev", config)
        base = flow.model
        for name in (*names, None):
            flow.model = base
            flow.lora(name).sample(steps=2, denoise=0.6)
        return flow.run()

    assert distance(three_in_a_row(SHARDED), three_in_a_row(STOCK)) < TOLERANCE


def test_a_lora_for_another_model_is_logged_and_left_out_as_in_stock(server):
    layer = "diffusion_model.blocks.0.self_attn.q"
    wider = {f"{layer}.lora_A.weight": seeded("a", 2, 512), f"{layer}.lora_B.weight": seeded("b", 512, 2)}
    loras = [(server.lora_file(tensors), 1.0) for tensors in (wider, lora("flux_dev", only="img_in"))]
    logged = len(server.log())
    ours, log = run(server, "wan_t2v", SHARDED, *loras), server.log()[logged:]
    assert f"ERROR lora {layer}.weight" in log
    assert "lora key not loaded: diffusion_model.img_in.lora_A.weight" in log
    assert distance(ours, run(server, "wan_t2v", STOCK, *loras)) < TOLERANCE


@pytest.mark.parametrize("config", [SHARDED, AXES["tensor"]], ids=["sharded", "tensor"])
def test_a_lora_that_was_saved_transposed_is_reshaped_as_in_stock(server, quantised, config):
    up, down = (f"diffusion_model.{QKV}.lora_{side}.weight" for side in "BA")
    usual = lora("flux_dev", only=QKV)
    transposed = {up: usual[down].T.contiguous(), down: usual[up].T.contiguous()}
    for file in (None, quantised):
        check(server, "flux_dev", (transposed, 1.0), file=file, config=config)


@pytest.mark.sampled
@pytest.mark.parametrize("config", [SHARDED, AXES["tensor"]], ids=["sharded", "tensor"])
@pytest.mark.parametrize("loading", ["server", "static_server"])
@pytest.mark.parametrize("kind", ["fp8", "fp8_e5m2", "legacy_fp8", "nvfp4", "plain_e4m3fn"])
def test_several_loras_on_a_quantised_weight_are_rounded_once_as_in_stock(request, loading, kind, config):
    server = request.getfixturevalue(loading)
    if not (path := server.models / f"stacked_{kind}.safetensors").exists():
        write_quantised("flux_dev", kind, path)
    loras = (on_small_weights("flux_dev"), 0.5), (lora("flux_dev"), 0.8), (flux_in_diffusers_names(), -0.5)
    check(server, "flux_dev", *loras, file=path.name, config=config)
