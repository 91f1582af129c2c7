"""Reading headers."""

import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.weights.files import read_header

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
