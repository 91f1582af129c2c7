"""Every format, whole and sharded, with a LoRA and without, against the stock loader."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_parallel_dit.dist_backend.weights import gguf_file
from support.cases import AXES, CASES, TOLERANCE, distance
from support.loras import lora
from support.models import write_model
from support.quantised import GGUF, MARKED, ROUNDS_INPUTS, SAFETENSORS, write_quantised
from support.workflow import STOCK, Workflow, host_is_old, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

WHOLE, SHARDED = {"ulysses_degree": 2}, {"ulysses_degree": 2, "fsdp_degree": 2}
OTHERS = ["wan21_i2v", "minimax_keyframes", "ltx23_i2v"]


class Files:
    """A quantised file, and a plain one with the weights that it stands for."""

    def __init__(self, server, case, kind):
        if kind == "w4a8" and host_is_old():
            pytest.skip("w4a8 needs ComfyUI 0.33")
        self.server, self.case, model = server, case, CASES[case].model
        self.quantised = f"{model}_{kind}.{'gguf' if kind in GGUF else 'safetensors'}"
        self.plain = f"{model}_{kind}_unpacked.safetensors"
        write_model(model, server.models / self.plain, write_quantised(model, kind, server.models / self.quantised))
        self.lora = server.lora_file(lora(model))
        self.stock = functools.cache(lambda file, lora: self.run(STOCK, file, lora))

    def run(self, config, file, lora=None):
        # One call: more steps would only blur the difference between rounding and a mistake.
        flow = Workflow(self.server, self.case, config, file).lora(lora).in_fp32().sample(steps=1, cfg=1.0)
        return flow.settled() if lora and config is STOCK else flow.run()


@pytest.fixture(scope="module")
def files(server):
    return functools.cache(lambda case, kind: Files(server, case, kind))


def check(files, kind, config, lora):
    ours = files.run(config, files.quantised, lora)
    if "offload" not in config:
        assert files.server.status()["models"][-1]["fsdp"] == config.get("fsdp_degree", 1)
    # Stock reads no GGUF.
    file = files.plain if kind in GGUF else files.quantised
    expected, allowed = files.stock(file, lora), TOLERANCE
    if kind in ROUNDS_INPUTS:
        # Each rounding of an input tips one way or the other with the order of a sum, so stock's error is the bound.
        exact = files.stock(files.plain, lora)
        expected, allowed = exact, 1.5 * distance(expected, exact)
    assert distance(ours, expected) < allowed
    if lora:
        assert distance(files.stock(files.plain, None), expected) > allowed, "a dropped LoRA would pass"


@pytest.mark.sampled
@pytest.mark.parametrize("patched", [False, True], ids=["", "lora"])
@pytest.mark.parametrize("config", [WHOLE, SHARDED], ids=["whole", "sharded"])
@pytest.mark.parametrize("kind", [*SAFETENSORS, *GGUF])
def test_each_format(files, kind, config, patched):
    each = files("flux_dev", kind)
    check(each, kind, config, each.lora if patched else None)


def test_every_format_that_comfyui_or_the_pack_reads_is_tested(server):
    assert {mark["format"] for mark, *_ in MARKED.values()} >= set(server.ask("TestFormats"))
    assert set(GGUF) == {*gguf_file.QUANTISED, "BF16"}


@pytest.mark.parametrize("kind", [*SAFETENSORS, "Q8_0", "Q4_K", "Q6_K", "BF16"])
def test_each_format_cut_by_tensor_parallel_with_a_lora(files, kind):
    check(files("flux_dev", kind), kind, AXES["tensor"], files("flux_dev", kind).lora)


@pytest.mark.sampled
@pytest.mark.parametrize("axis", ["tensor", "pipefusion"])
@pytest.mark.parametrize("case", OTHERS)
def test_other_models_quantised_and_in_parts_with_a_lora(files, case, axis):
    skip_unless_host_has(case)
    check(files(case, "legacy_fp8"), "legacy_fp8", AXES[axis], files(case, "legacy_fp8").lora)


def test_minimax_pruned_in_int8_with_convrot_and_references(files):
    skip_unless_host_has("minimax")
    check(files("minimax_wide_references", "int8_convrot"), "int8_convrot", SHARDED, None)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["legacy_fp8", "int8", "mxfp8", "Q8_0"])
@pytest.mark.parametrize("case", OTHERS)
def test_other_models_quantised_and_sharded_with_a_lora(files, case, kind):
    skip_unless_host_has(case)
    check(files(case, kind), kind, SHARDED, files(case, kind).lora)


@pytest.mark.sampled
@pytest.mark.parametrize("offload", ["model", "sequential"])
@pytest.mark.parametrize("config", [WHOLE, SHARDED], ids=["whole", "sharded"])
@pytest.mark.parametrize("kind", ["nvfp4", "int8_convrot", "Q4_K"])
def test_offloaded_with_a_lora(files, kind, config, offload):
    check(files("flux_dev", kind), kind, config | {"offload": offload}, files("flux_dev", kind).lora)


@pytest.mark.parametrize("kind", ROUNDS_INPUTS)
def test_one_dropped_scale_is_outside_the_bound(server, files, kind):
    each = files("flux_dev", kind)
    tensors = {name: tensor.clone() for name, tensor in load_file(server.models / each.quantised).items()}
    name = next(name for name in tensors if name.startswith("single_blocks.1.linear2.weight_s"))
    tensors[name] = torch.ones_like(tensors[name])
    save_file(tensors, server.models / f"dropped_{kind}.safetensors")
    exact = each.stock(each.plain, None)
    allowed = 1.5 * distance(each.stock(each.quantised, None), exact)
    assert distance(each.run(SHARDED, f"dropped_{kind}.safetensors"), exact) > allowed


@pytest.mark.sampled
@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", "fp8_e5m2", "fp8_e4m3fn_fast"])
# Not MiniMax H3: stock itself fails on it.
@pytest.mark.parametrize("case", ["flux_dev", "wan21_i2v", "ltx23_i2v"])
def test_weight_dtype_rounds_what_stock_rounds(server, case, weight_dtype):
    skip_unless_host_has(case)
    flows = (Workflow(server, case, each, weight_dtype=weight_dtype) for each in (SHARDED, STOCK))
    assert distance(*(each.in_fp32().sample().run() for each in flows)) < TOLERANCE


def test_weight_dtype_on_a_file_that_is_quantised_already(server, files):
    file = files("flux_dev", "fp8").quantised
    flows = (Workflow(server, "flux_dev", each, file, "fp8_e4m3fn") for each in (SHARDED, STOCK))
    assert distance(*(each.in_fp32().sample().run() for each in flows)) < TOLERANCE


@pytest.mark.parametrize(("kind", "left_out"), [("plain_e4m3fn", []), ("int8", ["the exchange hidden"])])
def test_the_hidden_state_is_not_swapped_for_a_kernel_that_computes_all_the_heads(files, kind, left_out):
    check(each := files("wan21_i2v", kind), kind, WHOLE | {"exchange": "hidden"}, None)
    assert list(each.server.status()["way"]["left_out"]) == left_out
