"""Operations that tests chain together on sharded tensors."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from .thread_workers import ramp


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


def chains(least, most):
    """Draws lists of steps for `chained`."""
    step = st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 4), st.integers(0, 11))
    return st.lists(step, min_size=least, max_size=most)


def chained(steps, x):
    for name, along, at in steps:
        x = OPERATIONS[name](x, along % x.ndim, at)
    return x
