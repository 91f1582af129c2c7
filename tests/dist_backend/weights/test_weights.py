"""Reading headers, and mapping a file's weights onto a family's model."""

import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from comfyui_parallel_dit.dist_backend.errors import InputError, UnsupportedError
from comfyui_parallel_dit.dist_backend.models.families import build_on_meta
from comfyui_parallel_dit.dist_backend.weights.files import read_header
from comfyui_parallel_dit.dist_backend.weights.keymap import Rows, Swapped, map_rows, under
from comfyui_parallel_dit.dist_backend.worker.loader import Dtypes, build_model
from support.catalogue import TINY_LTX, Model
from support.models import header_of, metadata, weights
from support.quantised import mark

GOOD = save({"a.weight": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}, {"config": "{}"})


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("headers") / "model.safetensors"

    def read(content):
        path.write_bytes(content)
        return read_header(str(path))

    return read


def with_header(table, data=b""):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "only 0 bytes"),
        (GOOD[:20], "ends inside its header"),
        (GOOD[:-5], "its last 5 bytes are missing"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!doctype html><title>Sign in</title>", "a web page"),
        (pickle.dumps({"state_dict": {}}), "a pickle"),
        (b"PK\x03\x04" + bytes(40), "a pickle"),
        (b"GGUF\x09" + bytes(40), "damaged GGUF"),
        ((2**62).to_bytes(8, "little") + b"{}", "over the limit"),
        (with_header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}}, bytes(4)), "damaged header"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(read, content, cause):
    with pytest.raises(InputError, match=f"^model.safetensors .*{cause}"):
        read(content)


def test_bytes_after_the_last_tensor_are_passed_over(read):
    assert read(GOOD + b"saved by a download tool").entries.keys() == {"a.weight", "b"}


def test_the_commonest_prefix_wins(read):
    prefixes = ["model.diffusion_model."] * 6 + ["net."] * 7
    assert len(read(save({f"{each}{at}": torch.ones(1) for at, each in enumerate(prefixes)})).entries) == 7


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone.safetensors cannot be read"):
        read_header(str(tmp_path / "gone.safetensors"))


@given(st.integers(0, len(GOOD) - 1))
def test_a_file_cut_anywhere_is_called_truncated(read, length):
    with pytest.raises(InputError, match="truncated"):
        read(GOOD[:length])


values = st.recursive(st.none() | st.integers(-1, 2**70) | st.floats() | st.just("F32"), st.lists, max_leaves=4)
entries = st.fixed_dictionaries({}, optional={"dtype": values, "shape": values, "data_offsets": values})
tables = st.dictionaries(st.sampled_from(["a", "__metadata__"]), entries | values)
damaged = st.builds(
    lambda at, byte: GOOD[:at] + byte + GOOD[at + 1 :], st.integers(0, len(GOOD)), st.binary(max_size=2)
)


@given(st.binary(max_size=80) | tables.map(with_header) | damaged)
def test_any_bytes_give_a_sound_header_or_a_refusal(read, content):
    try:
        header = read(content)
    except InputError as error:
        assert str(error).startswith("model.safetensors ")
    else:
        assert all(0 <= entry.data.size <= len(content) for entry in header.entries.values())


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "model.model.", "net.", "model."])
def test_the_prefix_is_found_and_other_parts_of_a_checkpoint_are_left_out(read, prefix):
    tensors = {f"{prefix}layer{number}": torch.ones(1) for number in range(6)}
    header = read(save(tensors | ({"vae.weight": torch.ones(1)} if prefix else {})))
    assert sorted(header.entries) == [f"layer{number}" for number in range(6)]


def test_fused_rows_are_split_and_halves_swapped():
    table = under("old.*", "new.*", {"qkv": ("q", "kv"), "gate.1": Swapped("glu")})
    header = header_of({"old.12.qkv.weight": (6, 4), "old.12.gate.1.bias": (8,), "same": (3,)})
    wanted = {"new.12.q.weight": (2, 4), "new.12.kv.weight": (4, 4), "new.12.glu.bias": (8,), "same": (3,)}
    assert map_rows(header, table, wanted) == {
        "new.12.q.weight": (Rows("old.12.qkv.weight", 0, 2),),
        "new.12.kv.weight": (Rows("old.12.qkv.weight", 2, 6),),
        "new.12.glu.bias": (Rows("old.12.gate.1.bias", 4, 8), Rows("old.12.gate.1.bias", 0, 4)),
        "same": (Rows("same", 0, 3),),
    }


def shapes(name):
    return {key.removeprefix("model.diffusion_model."): tuple(value.shape) for key, value in weights(name).items()}


@pytest.mark.parametrize(
    ("name", "changes", "settings", "message"),
    [
        ("wan_t2v", {"head.modulation": None}, None, "not a model that Parallel DiT supports .*Wan, "),
        ("wan_t2v", {"text_embedding.0.weight": None}, None, "lacks the weight text_embedding.0.weight"),
        ("wan_t2v", {"blocks.1.ffn.2.weight": (256, 8)}, None, r"blocks.1.ffn.2.weight of shape \[256, 8\]"),
        ("wan_t2v", {"cond_encoder.weight": (256, 16, 2, 2)}, None, "no place for: cond_encoder.weight"),
        ("wan_t2v", {"blocks.0.ffn.0.scale_weight": ()}, None, "no place for: blocks.0.ffn.0.scale_weight"),
        ("wan_t2v", {}, {"num_heads": 0}, "sizes that no Wan model has"),
        ("ltx23", {}, TINY_LTX | {"rope_type": "interleaved"}, "rope_type = interleaved.*LTX-2 has split"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(name, changes, settings, message):
    found = {key: shape for key, shape in (shapes(name) | changes).items() if shape is not None}
    with pytest.raises(InputError, match=message):
        build_on_meta(header_of(found, metadata(Model({}, settings=settings))))


@pytest.mark.parametrize(
    "name", ["wan21_flf", "flux_dev", "minimax_pruned", "minimax_full", "ltx23", "z_image", "sd35", "wan_animate"]
)
def test_no_tensor_is_left_unloaded(model_file, name):
    header = read_header(str(model_file(name)))
    parts = build_model(header, Dtypes(torch.bfloat16, torch.bfloat16), torch.device("cpu"))
    module, store = parts.module, parts.store
    store.place(1, None, 1.0, lambda place: None)
    small = [getattr(each.owner, each.attribute) for each in store.replicated.values()]
    tensors = [*small, *(layer.tensors["data"] for layer in store.layers.values())]
    assert not any(tensor.is_meta for tensor in (*tensors, *module.parameters(), *module.buffers()))
    assert sum(tensor.numel() for tensor in tensors) == sum(tensor.numel() for tensor in weights(name).values())


@pytest.mark.parametrize(
    ("name", "thing"),
    [("w6a8_int8", "weights in the format w6a8_int8"), ("asym_w4a8_int8", "asym_w4a8_int8 weights of 6 bits")],
)
def test_weights_of_six_bits_are_left_to_comfyui(read, name, thing):
    layer = {
        "a.weight": torch.zeros(4, 192, dtype=torch.int8),
        "a.weight_s_rel": torch.ones(4, 16),
        "a.weight_s_channel": torch.ones(4),
        "a.comfy_quant": mark({"format": name}),
    }
    with pytest.raises(UnsupportedError) as caught:
        read(save(layer))
    assert caught.value.things == [thing]
