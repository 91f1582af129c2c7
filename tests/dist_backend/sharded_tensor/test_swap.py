"""Swapping the hidden state: what is computed while it travels, and that it is what the other worker has."""

import functools
import threading
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn

from comfyui_parallel_dit.dist_backend.sharded_tensor import swap
from comfyui_parallel_dit.dist_backend.sharded_tensor.dispatcher import DISPATCHER, Dispatcher
from comfyui_parallel_dit.dist_backend.sharded_tensor.own_heads import project_own_heads
from comfyui_parallel_dit.dist_backend.sharded_tensor.partition import Partition
from comfyui_parallel_dit.dist_backend.sharded_tensor.tape import Tape
from comfyui_parallel_dit.dist_backend.sharded_tensor.tokens import on_own_tokens
from support.tensor_operations import chained, chains
from support.thread_workers import on_workers, ramp

X = ramp(2, 13, 4)


class _OwnTape(threading.local):
    tape = None


@pytest.fixture(autouse=True, scope="module")
def two_pieces_and_a_tape_for_each_thread():
    own = _OwnTape()
    tape = property(lambda _: own.tape, lambda _, value: setattr(own, "tape", value))
    with patch.object(swap, "_FEWEST_TO_CUT", 2), patch.object(Dispatcher, "tape", tape):
        yield


def new_layer(kind=nn.Linear):
    layer = kind(4, 6, dtype=torch.float64)
    layer.load_state_dict({"weight": ramp(6, 4), "bias": ramp(6)})
    return layer.requires_grad_(False)


def is_recomputed(make_keys):
    """Checks the other worker's keys, wherever the tape gives them."""
    expected = make_keys(new_layer()(X), X.clone(), new_layer())

    def on_a_worker(x):
        layer, swapped = new_layer(), swap.Swap(x.sharding)
        swapped.start(x.local)
        DISPATCHER.tape = tape = Tape(x, swapped)
        tape.layer(nn.Module.__call__, layer, keys := on_own_tokens(layer, x))
        keys = make_keys(keys, x, layer)
        if pieces := tape.for_the_other_worker([keys]):
            dim, tokens = keys.sharding
            found = torch.cat([each for (each,) in pieces], dim)
            torch.testing.assert_close(found, tokens.cut(expected, dim, 1 - tokens.axis.group.rank))
        return bool(pieces)

    first, second = on_workers(on_a_worker, X, 1, sequence=2)
    assert first == second
    return first


@settings(max_examples=150)
@given(chains(1, 3))
def test_whatever_is_done_to_the_keys_the_tape_gives_the_other_workers_or_nothing(steps):
    recomputed = is_recomputed(lambda keys, x, layer: chained(steps, keys))
    assert recomputed or not {name for name, *_ in steps} <= {"add a whole tensor", "add into itself", "where"}


def rope(keys, x, layer):
    heads = F.rms_norm(keys, (6,), ramp(6)).unflatten(2, (3, 2))
    out, (first, second) = torch.empty_like(heads), heads.unbind(3)
    out[..., 0], out[..., 1] = first * ramp(13, 1) - second, first + second * ramp(13, 1)
    return out.transpose(1, 2)


def change_a_table_afterwards(keys, x, layer):
    keys = keys * (table := ramp(13, 6))
    table.zero_()
    return keys


def change_the_input_afterwards(keys, x, layer):
    x.zero_()
    return keys


def change_the_layer_afterwards(keys, x, layer):
    layer.bias = None
    return keys


def write_through_a_view(keys, x, layer):
    keys[..., :4].add_(x)
    return keys


@pytest.mark.parametrize(
    ("make_keys", "is_on_the_tape"),
    [
        (rope, True),
        (change_a_table_afterwards, True),
        (change_the_input_afterwards, True),
        (lambda keys, x, layer: keys - keys.mean(1, keepdim=True), True),
        (change_the_layer_afterwards, False),
        (write_through_a_view, False),
        (lambda keys, x, layer: keys * x[..., :1], False),
        (lambda keys, x, layer: (keys[:, 5:9].mul_(2), keys)[1], False),
    ],
)
def test_keys_are_recomputed_only_if_the_tape_has_all_that_was_done_to_them(make_keys, is_on_the_tape):
    assert is_recomputed(make_keys) == is_on_the_tape


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x).mul_(2)


class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x * 2)


class Guarded(nn.Linear):
    """As under another pack's patch, where a weight is of a subclass that watches how it is used."""

    class Weight(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    def forward(self, x):
        return F.linear(x, self.weight.as_subclass(self.Weight), self.bias)


@pytest.mark.parametrize(("kind", "calls"), [(nn.Linear, 1), (Guarded, 1), (Doubling, 3), (Scaling, 3)])
def test_a_worker_projects_its_own_tokens_before_it_waits_and_casts_the_weights_once(kind, calls):
    def on_a_worker(x):
        swapped, events, axis = swap.Swap(x.sharding), [], x.sharding.partition.axis

        def noted(name, function, *arguments):
            events.append(name)
            return function(*arguments)

        swapped.start(x.local)
        swapped.piece = functools.partial(noted, "wait", swapped.piece)
        call, outputs = functools.partial(noted, "layer", nn.Module.__call__), Partition.of(axis, [0, 1, 1, 0, 1, 1])
        found = project_own_heads(call, outputs, swapped, new_layer(kind), x.local)
        torch.testing.assert_close(found, outputs.cut(new_layer(kind)(X), 2))
        return events

    for events in on_workers(on_a_worker, X, 1, sequence=2):
        assert (events[0], events.count("wait"), events.count("layer")) == ("layer", 2, calls)
