"""Any chain of operations gives the same on sharded tensors as on plain ones, or raises. Threads are the workers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.sharded_tensor.dispatcher import DISPATCHER, ShardingError
from support.thread_workers import on_workers, ramp


def written(x, dim, at):
    x = x.clone()
    x.narrow(dim, at % x.shape[dim], 1).mul_(3)
    return x


def assigned(x, dim, at):
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    buffer.narrow(dim, 0, at % x.shape[dim]).copy_(x.narrow(dim, 0, at % x.shape[dim]))
    return buffer + x


def split_dim(x, dim, at):
    divisors = [each for each in range(1, x.shape[dim] + 1) if x.shape[dim] % each == 0]
    return x.unflatten(dim, (divisors[at % len(divisors)], -1)) if x.ndim < 5 else x


# Each takes a tensor, one of its dims, and any number.
OPERATIONS = {
    "add a whole tensor": lambda x, dim, at: x + ramp(*x.shape[dim:]),
    "add its own flip": lambda x, dim, at: x * x.flip(dim),
    "add into itself": lambda x, dim, at: x.clone().add_(ramp(*x.shape)),
    "add into another": lambda x, dim, at: torch.add(ramp(*x.shape), x, out=torch.empty_like(x)),
    "write to a slice": written,
    "copy into a buffer": assigned,
    "linear": lambda x, dim, at: F.linear(x, ramp(4, x.shape[-1]), ramp(4)),
    "product": lambda x, dim, at: x @ x.transpose(-1, -2) if x.ndim > 1 and x.shape[-2] < 40 else x,
    "norm": lambda x, dim, at: F.layer_norm(x, x.shape[dim:], eps=0.1),
    "softmax": lambda x, dim, at: x.softmax(dim),
    "subtract the mean": lambda x, dim, at: x - x.mean(dim, keepdim=True),
    "divide by the total": lambda x, dim, at: x / (1 + x.abs().sum()),
    "largest": lambda x, dim, at: x.amax(dim) if x.ndim > 1 else x,
    "cumsum": lambda x, dim, at: x.cumsum(dim),
    "transpose": lambda x, dim, at: x.transpose(dim, at % x.ndim),
    "flatten": lambda x, dim, at: x.flatten(dim, min(dim + 1, x.ndim - 1)),
    "unflatten": split_dim,
    "slice": lambda x, dim, at: x.narrow(dim, at % x.shape[dim], x.shape[dim] - at % x.shape[dim]),
    "every second": lambda x, dim, at: x.movedim(dim, 0)[::2],
    "select": lambda x, dim, at: x.select(dim, at % x.shape[dim]) if x.ndim > 1 else x,
    "chunks turned round": lambda x, dim, at: torch.cat(x.chunk(2 + at % 2, dim)[::-1], dim),
    "cat with a whole tensor": lambda x, dim, at: torch.cat([ramp(*x.shape).narrow(dim, 0, 1), x], dim),
    "stack": lambda x, dim, at: torch.stack([x, ramp(*x.shape)], dim) if x.ndim < 5 else x,
    "repeat": lambda x, dim, at: x.repeat(*(1 + (each == dim) for each in range(x.ndim))),
    "expand": lambda x, dim, at: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]) if x.ndim < 5 else x,
    "pad": lambda x, dim, at: F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (1, at % 2)),
    "index": lambda x, dim, at: x.index_select(dim, torch.tensor([at % x.shape[dim], 0])),
    "reorder": lambda x, dim, at: x[(slice(None),) * dim + (torch.arange(at, at + 17) * 5 % x.shape[dim] - 1,)],
    "where": lambda x, dim, at: torch.where(x > 0.123, x, ramp(x.shape[-1])),
}


@settings(max_examples=120)
@given(
    shape=st.tuples(st.integers(2, 3), st.integers(2, 12), st.integers(1, 6)),
    dim=st.integers(1, 2),
    grid=st.sampled_from([(1, 2), (1, 3), (2, 2)]),
    steps=st.lists(
        st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 4), st.integers(0, 11)), min_size=3, max_size=6
    ),
)
def test_a_chain_of_operations_gives_what_it_does_on_the_whole_tensor(shape, dim, grid, steps):
    def chain(x):
        for name, along, at in steps:
            x = OPERATIONS[name](x, along % x.ndim, at)
        return x

    for result in on_workers(chain, ramp(*shape), dim, *grid):
        torch.testing.assert_close(result, chain(ramp(*shape)))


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
