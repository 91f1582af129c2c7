import contextlib
import io
import json
import re
import struct
import subprocess
import sys
from dataclasses import fields as fields_of

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend import pool as pool
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.protocol.codec import (
    Message,
    ProtocolError,
    Struct,
    TensorRef,
    map_leaves,
    pack_message,
    read_message,
)
from comfyui_parallel_dit.dist_backend.protocol.messages import Done
from support.comfy import REPOSITORY
from support.models import seeded

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool]
VIEWS = [lambda t: t, lambda t: t.transpose(0, -1), lambda t: t.expand(2, *t.shape), lambda t: t.flatten()[1::3]]
tensors = st.builds(
    lambda shape, dtype, view: view((seeded("values", *shape) * 9).to(dtype)),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
)
plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
keys = st.sampled_from(["tensor", "dict", "held", "x"])


def trees(leaves):
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8)


def packed(value):
    return b"".join(pack_message(7, Done(0, value)))


def frame(content, sizes=(), data=b""):
    header = json.dumps({"content": content, "sizes": sizes}).encode()
    return io.BytesIO(struct.pack("<I", len(header)) + header + data)


def holding(tensor):
    return [1, {"struct": "StoreBlobs", "dict": {"start": 0, "blobs": tensor}}]


def comparable(tree):
    return map_leaves(
        lambda leaf: (leaf.dtype, leaf.shape, leaf.tolist()) if torch.is_tensor(leaf) else (type(leaf), leaf), tree
    )


@given(trees(plain | tensors | st.builds(TensorRef, st.text(max_size=3))))
def test_any_tree_arrives_unchanged(tree):
    request, message = read_message(io.BytesIO(packed(tree)))
    assert request == 7
    assert comparable(message.value) == comparable(tree)


@given(st.data())
def test_a_message_cut_short_means_the_other_side_has_gone(data):
    whole = packed({"x": torch.ones(9)})
    with pytest.raises(EOFError):
        read_message(io.BytesIO(whole[: data.draw(st.integers(0, len(whole) - 1))]))


@given(st.data())
def test_damaged_bytes_give_a_message_or_a_protocol_error(data):
    damaged = bytearray(packed({"x": [torch.ones(2, 3), TensorRef("1")]}))
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ProtocolError, EOFError):
        assert isinstance(read_message(io.BytesIO(damaged))[1], Message)


@given(trees(plain))
def test_json_that_is_no_message_is_a_protocol_error(content):
    with pytest.raises(ProtocolError):
        read_message(frame(content))


@pytest.mark.parametrize(
    "stream",
    [
        io.BytesIO(b"\xff\xff\xff\xff"),
        frame(holding(None), sizes=[2**60]),
        frame(holding(None), sizes=[-1]),
        frame(holding({"tensor": 0, "dtype": "float32", "shape": [2**40]}), [4], b"1234"),
        frame(holding({"tensor": 0, "dtype": "load", "shape": [1]}), [4], b"1234"),
    ],
)
def test_impossible_sizes_are_refused_before_anything_is_allocated(stream):
    assert read_message(frame(holding({"tensor": 0, "dtype": "float32", "shape": [1]}), [4], b"1234"))[0] == 1
    with pytest.raises(ProtocolError):
        read_message(stream)


def test_every_field_of_a_message_has_a_type():
    def family(kind):
        return [kind, *(each for child in kind.__subclasses__() for each in family(child))]

    fields = {f"{kind.__name__}.{each.name}": str(each.type) for kind in family(Struct)[1:] for each in fields_of(kind)}
    assert {"CallEngine.split", "ModelSpec.path"} <= set(fields)
    assert [name for name, kind in fields.items() if re.search(r"\b(Any|object)\b", kind)] == []


def test_an_agent_can_read_every_struct_that_it_may_have_to_relay():
    backend = "comfyui_parallel_dit.dist_backend"
    script = f"import {backend}.cluster.agent, {backend}.protocol.codec as codec; print(*codec._STRUCTS)"
    known = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    sources = "".join(each.read_text() for each in REPOSITORY.glob("dist_backend/**/*.py"))
    assert {"Tagged"} < set(re.findall(r"class (\w+)\((?:Struct|Message)\)", sources)) <= set(known)


def test_a_tensor_over_the_limit_is_refused_before_it_is_copied():
    with pytest.raises(InputError, match="limit is 4 GiB"):
        packed(torch.zeros(1).expand(2**40))


@pytest.mark.parametrize("value", [object(), print, {1: 2}, torch.ones(1, dtype=torch.complex64)])
def test_objects_are_refused_rather_than_pickled(value):
    with pytest.raises(InputError, match="cannot be sent"):
        packed([value])
