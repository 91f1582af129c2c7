"""The exchanges other than Ulysses' own, on real workers. `test_conformance.py` runs each on every family."""

from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.plan import Plan, make_plan
from comfyui_parallel_dit.dist_backend.pool import ModelSpec
from comfyui_parallel_dit.dist_backend.protocol.codec import TensorRef
from comfyui_parallel_dit.dist_backend.weights.files import read_header
from comfyui_parallel_dit.dist_backend.weights.formats import FORMATS
from comfyui_parallel_dit.dist_backend.weights.patches import Patch
from comfyui_parallel_dit.dist_backend.worker.loader import Dtypes, build_model
from support import recordings
from support.cases import CASES, TOLERANCE, distance
from support.models import seeded
from support.quantised import GGUF, SAFETENSORS, write_quantised
from support.steps import run

TWO = Plan(("cpu",) * 2, 2, by_speed=False)
NEW = ["keys", "hidden", "recompute"]


def sent(pool):
    return pool.status()["workers"][0]["sent_bytes"]


def large(case, rows=7, columns=11):
    """Enough tokens for the hidden state to travel in chunks, and an odd number of them."""
    inputs = recordings.load(case)["inputs"]
    shape = inputs["x"].shape
    return inputs | {"x": seeded("large", *shape[:-2], 10 * rows, 6 * columns)}


@pytest.mark.parametrize("case", ["wan_t2v", "flux_schnell"])
def test_each_exchange_sends_its_share_of_ulysses_bytes_with_the_same_result(pool, model_file, case):
    model, inputs, outputs, sizes = ModelSpec.of(model_file(case)), large(case), {}, {}
    for name in ("qkv", *NEW):
        # At the second step the other worker's rope table is already here.
        for _ in range(2):
            outputs[name] = pool.call(model, replace(TWO, exchange=name), inputs)
        sizes[name] = sent(pool)
        assert pool.status()["split"]["exchange"] == name
    pool.rest()
    assert [sizes[name] / sizes["qkv"] for name in NEW] == pytest.approx([1, 0.75, 0.5], abs=0.02)
    assert all(distance(outputs[name], outputs["qkv"]) < TOLERANCE for name in NEW)


def test_grouped_keys_travel_once_for_each_group(pool, model_file):
    model, sizes = ModelSpec.of(model_file(CASES["krea2"].model)), {}
    for name in ("keys", "recompute"):
        for _ in range(2):
            recordings.replay(pool, model, replace(TWO, exchange=name), recordings.load("krea2"))
        sizes[name] = sent(pool)
    pool.rest()
    # Two queries share a key, so keys and values together are as wide as the hidden state.
    assert sizes["keys"] == pytest.approx(sizes["recompute"], rel=0.02)


@pytest.mark.sampled
@pytest.mark.parametrize("exchange", NEW)
@pytest.mark.parametrize("case", CASES)
def test_every_variant_matches_ulysses_over_several_steps(pool, model_file, case, exchange):
    model, plan = ModelSpec.of(model_file(CASES[case].model)), replace(TWO, exchange=exchange, fsdp=2)
    inputs = recordings.inputs_of(pool, model, plan, recordings.load(case))
    ours, expected = (run(pool, model, each, inputs, drift=[0, 0.5]) for each in (plan, replace(TWO, fsdp=2)))
    assert distance(ours, expected) < TOLERANCE


def test_a_kept_rope_table_serves_only_its_own_conditioning(pool, model_file):
    model, inputs = ModelSpec.of(model_file("wan_t2v")), recordings.load("wan_t2v")["inputs"]
    # As many tokens in another shape, and more kinds than are kept.
    shapes = [(2, 4, 12), (2, 12, 4), (1, 8, 12), (1, 12, 8), (4, 4, 6), (4, 6, 4)]
    calls = [inputs | {"x": seeded("x", len(inputs["x"]), 16, *shape)} for shape in shapes]
    expected = [pool.call(model, TWO, each) for each in calls]
    order = [0, 1, 0, 2, 3, 4, 5, 1, 0]
    ours = [pool.call(model, replace(TWO, exchange="hidden"), calls[at]) for at in order]
    assert distance(ours, [expected[at] for at in order]) < TOLERANCE
    pool.rest()


@pytest.mark.parametrize(
    ("kind", "is_fast"),
    [(kind, False) for kind in (*SAFETENSORS, *GGUF[:2], "Q4_K", "BF16")]
    # The other two kernels need a GPU.
    + [(kind, True) for kind in SAFETENSORS if kind not in ("mxfp8", "nvfp4")],
)
def test_some_rows_of_a_layer_in_any_format_are_those_of_the_whole_layer(tmp_path, kind, is_fast):
    write_quantised("flux_schnell", kind, path := tmp_path / "model")
    precision = Dtypes(torch.float32, torch.float32, tuple(FORMATS) * is_fast)
    store = build_model(read_header(str(path)), precision, torch.device("cpu")).store
    layer, x = store.layers[name := "single_blocks.0.linear1.weight"], seeded("x", 1, 32, 256)
    held = {"up": seeded("up", 256, 4), "down": seeded("down", 4, 256) / 16}
    on_keys = Patch("lora", {slot: TensorRef(slot) for slot in held}, rows=(256, 256))
    for patches in ({}, {name: [on_keys]}):
        store.patch_tensors = held
        store.set_patches(patches, list(held))
        store.place(1, None, 1, lambda activity: None)
        for rows in (range(128), range(128, 384), range(640, layer.out_features), range(64, 192)):
            with torch.inference_mode():
                assert distance(layer.cut_to(rows, x.dtype)(x), layer(x)[..., rows.start : rows.stop]) < 1e-5


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"exchange": "hidden", "ulysses_degree": 4}, "more than two workers"),
        ({"exchange": "keys", "ring_degree": 2}, "ring_degree"),
        ({"exchange": "recompute", "tensor_parallel_degree": 2}, "tensor parallel"),
        ({"exchange": "keys", "pipefusion_parallel_degree": 2}, "PipeFusion"),
        ({"exchange": "hidden", "exchange_8bit": True}, "exchange_8bit"),
        ({"exchange": "Hidden "}, "Choose one of auto, qkv, keys, hidden, recompute"),
    ],
)
def test_an_exchange_that_another_setting_rules_out_is_refused_by_name(settings, named):
    with pytest.raises(InputError, match=f"exchange is .*{named}"):
        make_plan(ParallelConfig("cpu", **settings))
