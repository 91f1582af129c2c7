"""Quantised files, GGUF files and folders that cannot be used are refused by name."""

import json

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.weights.files import file_stamp, read_header
from comfyui_parallel_dit.dist_backend.weights.reader import read_tensor

ONE = torch.tensor(1.0)


def write_gguf(path, values, kind=None, true_shape=None):
    writer = gguf.GGUFWriter(path, "wan")
    if true_shape:
        writer.add_array("comfy.gguf.orig_shape.a.weight", true_shape)
    writer.add_tensor("a.weight", values, raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def test_a_folded_gguf_tensor_gets_its_true_shape(tmp_path):
    values = np.arange(512, dtype=np.float32)
    header = read_header(str(write_gguf(tmp_path / "a.gguf", values.reshape(2, 256), true_shape=[8, 16, 1, 2, 2])))
    assert torch.equal(read_tensor(header.entries["a.weight"].data), torch.tensor(values).view(8, 16, 1, 2, 2))


def test_a_gguf_type_that_cannot_be_unpacked(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", np.zeros((2, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)
    with pytest.raises(InputError, match=r"a.gguf stores a.weight as IQ2_XXS.*Use Q8_0"):
        read_header(str(path))


@pytest.fixture(scope="module")
def small_gguf(tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("gguf") / "a.gguf", np.ones((2, 32), np.float32), true_shape=[4, 16])
    return path, path.read_bytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(st.integers(4, 200), st.binary(max_size=2), st.booleans())
def test_a_damaged_gguf_gives_a_sound_header_or_a_refusal(small_gguf, at, junk, truncated):
    path, good = small_gguf
    path.write_bytes(good[:at] + (b"" if truncated else junk + good[at + len(junk) :]))
    try:
        header = read_header(str(path))
    except InputError as error:
        assert str(error).startswith("a.gguf ")
    else:
        assert not truncated
        assert all(read_tensor(weight.data).nbytes == weight.data.size for weight in header.entries.values())


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "pipeline" / "transformer").mkdir(parents=True)
    for name in "ab":
        save_file({name: ONE}, folder / f"{name}.safetensors")
    save_file({"c": ONE}, folder.parent / "outside.safetensors")
    return folder


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("<html>", "index.json that cannot be read"),
        ({}, "an index with no weight_map"),
        ({"weight_map": {"a": "a.safetensors", "z": "b.safetensors"}}, "lacks z, which its index names"),
        ({"weight_map": {"c": "../outside.safetensors"}}, "lacks the shard ../outside.safetensors"),
    ],
)
def test_a_folder_whose_index_is_wrong(folder, index, message):
    (folder / "model.safetensors.index.json").write_text(index if isinstance(index, str) else json.dumps(index))
    with pytest.raises(InputError, match=f"^pipeline/transformer .*{message}"):
        read_header(str(folder))


def test_a_folders_stamp_follows_each_of_its_shards(folder):
    before = file_stamp(str(folder))
    save_file({"b": torch.ones(2)}, folder / "b.safetensors")
    assert file_stamp(str(folder)) != before
