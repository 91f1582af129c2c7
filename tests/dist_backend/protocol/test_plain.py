import io
import threading

import numpy as np
import pytest
import torch

from comfyui_parallel_dit.dist_backend.protocol import messages as m
from comfyui_parallel_dit.dist_backend.protocol import plain
from comfyui_parallel_dit.dist_backend.protocol.codec import pack_message, read_message

CPU = torch.device("cpu")


def crossed(value):
    data, tensors = plain.pack(value, CPU, {})
    sent = m.UpdateEngine("", 1, data, blobs=[plain.bytes_of(each) for each in tensors])
    _, arrived = read_message(io.BytesIO(b"".join(pack_message(1, sent))))
    return plain.unpack(arrived.content, arrived.blobs, CPU, {})


def test_every_container_and_number_keeps_its_type():
    value = {
        (1, "a"): [torch.Size([2]), {3}, slice(1, None), (), np.float32(0.1), torch.bfloat16, CPU],
        2: float("inf"),
    }
    assert repr(crossed(value)) == repr(value)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        torch.tensor([1 + 2j, 3j]).conj(),
        torch.tensor(True),
        torch.zeros(2, 0, dtype=torch.float8_e4m3fn),
    ],
    ids=["channels last", "complex", "no dim", "empty"],
)
def test_a_tensor_keeps_its_values_its_layout_and_its_identity(tensor):
    first, second = crossed([tensor, tensor])
    assert first is second and (first.dtype, first.shape, first.tolist()) == (
        tensor.dtype,
        tensor.shape,
        tensor.tolist(),
    )
    assert not tensor.numel() or first.stride() == tensor.stride()


@pytest.mark.parametrize(("value", "name"), [(print, "a function"), (threading.Lock(), "a thread's lock")])
def test_anything_else_is_refused_by_its_kind(value, name):
    with pytest.raises(plain.NotPlainError, match=name):
        plain.pack({"options": [value]}, CPU, {})
