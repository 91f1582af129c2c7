"""LoRAs through the stock loader nodes."""

from dataclasses import replace

import psutil
import pytest
import torch

from comfyui_parallel_dit.dist_backend.protocol.codec import TensorRef
from comfyui_parallel_dit.dist_backend.weights.files import read_header
from comfyui_parallel_dit.dist_backend.weights.patches import Patch
from comfyui_parallel_dit.dist_backend.weights.quantisation import INTEGER_FORMATS
from comfyui_parallel_dit.dist_backend.weights.rounding import seed_of
from comfyui_parallel_dit.dist_backend.worker.loader import Dtypes, build_model
from support.cases import AXES, CASES, PICTURE, POOLED, TOLERANCE, distance
from support.loras import KINDS, flux_control, flux_in_diffusers_names, lora, on_small_weights
from support.models import seeded, write_model
from support.quantised import write_quantised
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

WHOLE, SHARDED = {"ulysses_degree": 2}, {"ulysses_degree": 2, "fsdp_degree": 2}
QKV = "double_blocks.0.img_attn.qkv"


@pytest.fixture(scope="module")
def quantised(server):
    """The names of an fp8 file and of the plain one that it stands for."""
    plain = write_quantised("flux_dev", "fp8", server.models / "patched_fp8.safetensors")
    return "patched_fp8.safetensors", write_model("flux_dev", server.models / "patched_plain.safetensors", plain).name


def run(server, case, config, *loras, file=None):
    flow = Workflow(server, case, config, file)
    for name, strength in loras:
        flow.lora(name, strength)
    return flow.sample(steps=2).run()


def check(server, case, *loras, files=(None, None), config=SHARDED):
    named = [(server.lora_file(tensors), strength) for tensors, strength in loras]
    stock = run(server, case, STOCK, *named, file=files[1])
    assert distance(run(server, case, config, *named, file=files[0]), stock) < TOLERANCE
    assert distance(run(server, case, STOCK, *named[:-1], file=files[1]), stock) > 100 * TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_merged_into_shards(server, kind):
    check(server, "flux_dev", (lora("flux_dev", kind), 0.7))


@pytest.mark.parametrize("kind", ["kohya", "dora", "dora_by_column", "lokr", "boft", "diff"])
def test_each_kind_on_quantised_shards(server, quantised, kind):
    check(server, "flux_dev", (lora("flux_dev", kind), 0.7), files=quantised)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["peft", "dora", "lokr"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "fp8"])
def test_on_some_rows_of_a_fused_layer(server, quantised, packed, kind):
    check(server, "flux_dev", (flux_in_diffusers_names(kind), 1.0), files=quantised if packed else (None, None))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["dora", "dora_by_column", "loha", "glora", "boft"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "fp8"])
def test_on_layers_cut_by_tensor_parallel(server, quantised, packed, kind):
    loras = (flux_in_diffusers_names(), 1.0), (lora("flux_dev", kind), 0.7)
    check(server, "flux_dev", *loras, files=quantised if packed else (None, None), config=AXES["tensor"])


@pytest.mark.parametrize("offload", ["none", "model", "sequential"])
def test_stacked_in_order(server, offload):
    loras = (lora("flux_dev"), 0.8), (lora("flux_dev", "dora", "second"), 0.5), (lora("flux_dev", "loha"), -0.4)
    check(server, "flux_dev", *loras, config=WHOLE | {"offload": offload})


@pytest.mark.parametrize("case", ["wan21_flf", "flux_dev", "minimax_keyframes", "ltx23_i2v"])
def test_each_family_with_its_text_layers_norms_and_tables(server, case):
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
    assert f"ERROR lora {layer}.weight is not applied" in log
    assert "lora key not loaded: diffusion_model.img_in.lora_A.weight" in log
    assert distance(ours, run(server, "wan_t2v", STOCK, *loras)) < TOLERANCE


@pytest.mark.parametrize("config", [SHARDED, AXES["tensor"]], ids=["sharded", "tensor"])
def test_a_lora_that_was_saved_transposed_is_reshaped_as_in_stock(server, quantised, config):
    up, down = (f"diffusion_model.{QKV}.lora_{side}.weight" for side in "BA")
    usual = lora("flux_dev", only=QKV)
    transposed = {up: usual[down].T.contiguous(), down: usual[up].T.contiguous()}
    for files in ((None, None), quantised):
        check(server, "flux_dev", (transposed, 1.0), files=files, config=config)


def merged_distances(server, kind, *loras, config=WHOLE, weight_dtype="default"):
    """From stock on the same quantised file: with `merge_lora`, and without."""
    file, names = f"merged_{kind}.safetensors", [(server.lora_file(tensors), strength) for tensors, strength in loras]
    write_quantised("flux_dev", kind, server.models / file)

    def sample(config):
        flow = Workflow(server, "flux_dev", config, file, weight_dtype)
        for name, strength in names:
            flow.lora(name, strength)
        return flow.sample(steps=1, cfg=1).run()

    stock = sample(STOCK)
    return [distance(sample(config | {"merge_lora": merge}), stock) for merge in (True, False)]


@pytest.mark.parametrize("kind", ["fp8", "fp8_e5m2", "legacy_fp8", "mxfp8", "nvfp4"])
def test_merge_lora_rounds_as_stock_does(server, kind):
    loras = (lora("flux_dev"), 0.8), (flux_in_diffusers_names(), -0.5)
    merged, apart = merged_distances(server, kind, *loras, config=SHARDED)
    assert merged < TOLERANCE < apart / 10


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_merge_lora_rounds_as_stock_does_under_tensor_parallel(server, kind):
    merged, apart = merged_distances(server, kind, (lora("flux_dev"), 0.8), config=AXES["tensor"])
    assert merged < TOLERANCE < apart / 10


def test_merge_lora_rounds_matrices_and_biases_as_stock_does_under_an_fp8_weight_dtype(server):
    loras = (lora("flux_dev"), 0.8), (on_small_weights("flux_dev"), 0.5)
    merged, apart = merged_distances(server, "plain_e4m3fn", *loras, weight_dtype="fp8_e4m3fn")
    assert merged < TOLERANCE < apart / 10


def test_merge_lora_rounds_nothing_where_stock_widens_the_file(server):
    assert max(merged_distances(server, "plain_e4m3fn", (lora("flux_dev"), 0.8))) < TOLERANCE


@pytest.mark.parametrize("kind", ["int8", "int8_convrot", "w4a4", "w4a8"])
def test_merge_lora_gives_an_integer_layer_the_very_output_that_stock_does(server, kind):
    """A whole model would not do: these formats round each input too, which magnifies the order of a sum."""
    file, tensors = f"merged_{kind}.safetensors", lora("flux_dev", only=QKV)
    write_quantised("flux_dev", kind, server.models / file)
    stock = server.ask("TestPatchedLayer", file=file, lora=server.lora_file(tensors), layer=QKV)
    cpu, header = torch.device("cpu"), read_header(str(server.models / file))
    store = build_model(header, Dtypes(torch.float32, torch.float32, INTEGER_FORMATS), cpu).store
    store.patch_tensors, name = stock["factors"], f"{QKV}.weight"
    patch, outputs = Patch("lora", {role: TensorRef(role) for role in ("up", "down")}, scale=stock["scale"]), []
    for seeds in ({name: seed_of(name)}, {}):
        store.set_patches({name: [patch]}, ["up", "down"], seeds)
        store.place(1, None, 1.0, lambda place: None)
        outputs.append(store.layers[name](stock["input"]))
    assert distance(outputs[0], stock["output"]) < 1e-6 < 1e-3 < distance(outputs[1], stock["output"])
