"""Any chain of operations gives the same on sharded tensors as on plain ones, or raises. Threads are the workers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.sharded_tensor.dispatcher import DISPATCHER, ShardingError
from support.tensor_operations import chained, chains
from support.thread_workers import on_workers, ramp


@settings(max_examples=120)
@given(
    shape=st.tuples(st.integers(2, 3), st.integers(2, 12), st.integers(1, 6)),
    dim=st.integers(1, 2),
    grid=st.sampled_from([(1, 2), (1, 3), (2, 2)]),
    steps=chains(3, 6),
)
def test_a_chain_of_operations_gives_what_it_does_on_the_whole_tensor(shape, dim, grid, steps):
    for result in on_workers(lambda x: chained(steps, x), ramp(*shape), dim, *grid):
        torch.testing.assert_close(result, chained(steps, ramp(*shape)))


def test_a_block_of_the_usual_kind_gathers_nothing(monkeypatch):
    def block(x):
        heads = F.rms_norm(F.linear(x, ramp(12, 4)).unflatten(2, (3, 4)), (4,)).transpose(1, 2)
        joined = torch.cat([ramp(2, 3, 5, 4), heads * ramp(7, 4)], 2)
        x += F.gelu(joined[:, :, 5:].transpose(1, 2).flatten(2)).chunk(3, -1)[1]
        return x

    gathers = []
    monkeypatch.setattr(DISPATCHER, "on_gather", lambda reason, size: gathers.append(reason))
    torch.testing.assert_close(on_workers(block, ramp(2, 7, 4), 1)[0], block(ramp(2, 7, 4)))
    assert gathers == ["a read"] * 3


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda x, view: view.add_(1), "write to a gathered copy"),
        (lambda x, view: view[0].zero_(), "write to a gathered copy"),
        (lambda x, view: (x.add_(1), view + 1), "changed in place while a gathered copy"),
    ],
)
def test_a_view_that_had_to_be_gathered_never_goes_out_of_step_in_silence(write, message):
    with pytest.raises(ShardingError, match=message):
        on_workers(lambda x: write(x, x[:, ::2]), ramp(2, 7, 4), 1)


@pytest.mark.parametrize("grid", [(1, 2), (1, 3), (2, 2)])
def test_tokens_that_are_put_in_another_order_and_back_stay_with_their_workers(monkeypatch, grid):
    order = torch.arange(40) * 7 % 40

    def block(x):
        padded = F.linear(x[:, torch.cat([order, order[:5]])], ramp(3, 4))
        return x[..., :3] + padded[:, order.argsort() - 45]

    gathers = []
    monkeypatch.setattr(DISPATCHER, "on_gather", lambda reason, size: gathers.append(reason))
    for result in on_workers(block, ramp(2, 40, 4), 1, *grid):
        torch.testing.assert_close(result, block(ramp(2, 40, 4)))
    assert set(gathers) == {"a read"}
