"""Operations on a picture in bands give the whole picture's result, and gather nothing."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.sharded_tensor.tensor import sharding_of
from support.thread_workers import on_workers, ramp


def check(function, tensor, workers, stays_in_bands=True):
    def run(x):
        out = function(x)
        assert (sharding_of(out) is not None) == stays_in_bands
        return out

    for result in on_workers(run, tensor, tensor.ndim - 2, sequence=workers):
        torch.testing.assert_close(result, function(tensor))


WORKERS = st.integers(2, 4)


@settings(max_examples=120)
@given(
    workers=WORKERS,
    rows=st.integers(1, 14),
    kernel=st.integers(1, 5),
    stride=st.integers(1, 3),
    padding=st.integers(0, 3),
    dilation=st.integers(1, 2),
    # A wide band is not copied.
    columns=st.sampled_from([2, 90]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_convolution(workers, rows, kernel, stride, padding, dilation, columns, layout):
    assume(rows + 2 * padding > dilation * (kernel - 1))
    weight, bias, x = ramp(3, 2, kernel, 1), ramp(3), ramp(2, 2, rows, columns).contiguous(memory_format=layout)
    check(lambda x: F.conv2d(x, weight, bias, (stride, 1), (padding, 0), (dilation, 1)), x, workers)


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("workers", [2, 3])
def test_a_wide_band_has_only_its_edges_done_again(kernel, workers):
    weight = ramp(2, 2, 2, kernel, 3)
    check(lambda x: F.conv3d(x, weight, None, 1, (0, kernel // 2, 1)), ramp(1, 2, 3, 14, 40), workers)


@settings(max_examples=60)
@given(
    workers=WORKERS,
    mode=st.sampled_from(["constant", "replicate", "reflect"]),
    sizes=st.tuples(*[st.integers(0, 2)] * 4),
)
def test_any_padding(workers, mode, sizes):
    check(lambda x: F.pad(x, sizes, mode), ramp(1, 2, 13, 3), workers)


@pytest.mark.parametrize(
    ("mode", "sizes"), [("reflect", (0, 0, 2, 2)), ("circular", (1, 1, 1, 1)), ("constant", (0, 0, -1, 0))]
)
def test_padding_that_needs_another_bands_rows_is_still_right(mode, sizes):
    x = ramp(1, 2, 5, 3)
    for result in on_workers(lambda x: F.pad(x, sizes, mode), x, 2):
        assert torch.equal(result, F.pad(x, sizes, mode))


OTHERS = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2.0),
    "nearest exact, to a size": lambda x: F.interpolate(x, size=(4 * x.shape[2], 7), mode="nearest-exact"),
    "frames too": lambda x: F.interpolate(x[:, :, None], scale_factor=(3.0, 2.0, 2.0)),
    "pixel shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 3, 2),
    "group norm": lambda x: F.group_norm(x.float() + 5, 2, ramp(4).float(), ramp(4).float()),
    "group norm of tokens": lambda x: F.group_norm(x.float().flatten(2), 4),
}


@pytest.mark.parametrize("rows", [2, 7])
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_layers_even_with_fewer_rows_than_workers(name, rows):
    x, function = ramp(2, 4, rows, 5), OTHERS[name]
    for result in on_workers(lambda x: sharding_of(out := function(x)) and out, x, 2):
        torch.testing.assert_close(result, function(x), atol=2e-5, rtol=0)


@pytest.mark.parametrize("options", [{"scale_factor": 1.5}, {"scale_factor": 2.0, "mode": "bilinear"}])
def test_other_kinds_of_scaling_are_gathered(options):
    check(lambda x: F.interpolate(x, **options), ramp(1, 2, 6, 4), 3, stays_in_bands=False)
