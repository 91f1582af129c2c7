"""The mirror alone: two heaps in one process, with no model and no worker."""

import collections
import functools
import random
import threading
import types

import numpy as np
import pytest
import torch

from support.comfy_process import stop, with_comfyui

pytestmark = pytest.mark.comfyui
teardown_module = stop


class Pair:
    """`here` is a value in ComfyUI's heap, and `there` is what a worker's heap has of it."""

    def __init__(self, value):
        from comfyui_parallel_dit.nodes.native.mirror.heap import Heap

        self.host, self.worker = (Heap(torch.device("cpu"), is_worker) for is_worker in (False, True))
        self.here = value
        self.send()

    def send(self):
        """Returns the bytes that crossed."""
        (self.there,), size = _update(self.host, self.worker, self.here)
        self.worker.drop(self.host.collect(self.here, (), everything=True))
        self.host.set_aside_unused()
        return size

    def answer(self):
        _update(self.worker, self.host, None)


def _update(source, target, value):
    from comfyui_parallel_dit.nodes.native.mirror.update import Writer, read_update

    writer, changed = Writer(source), source.changed()
    writer.value(value)
    writer.changes(changed)
    writer.values_of(source.rewritten())
    update = writer.finish()
    blobs = [each.clone() for each in update.blobs]
    return read_update(target, update._replace(blobs=blobs)), len(update.pickled) + sum(each.nbytes for each in blobs)


class Slotted:
    __slots__ = ("item",)


def _counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def _slotted():
    (made := Slotted()).item = 0
    return made


def _bump(owner):
    owner.item += 1


def _rotate(table):
    key = next(iter(table))
    table[key] = table.pop(key)


# Each is how to make some state, how to change it, and how to read it.
STATE = {
    "list": (list, lambda it: it.append(len(it)), list),
    "dict": (dict, lambda it: it.update({len(it): "a"}), dict),
    "set": (set, lambda it: it.add(len(it)), sorted),
    "deque": (lambda: collections.deque(maxlen=1), lambda it: it.append(sum(it) + 1), list),
    "order of a dict": (lambda: dict.fromkeys("abc"), _rotate, list),
    "attribute": (lambda: types.SimpleNamespace(item=0), _bump, lambda it: it.item),
    "slot": (_slotted, _bump, lambda it: it.item),
    "class attribute": (lambda: type("Made", (), {"item": 0}), _bump, lambda it: it.item),
    "closure": (_counter, lambda it: it(), lambda it: it.__closure__[0].cell_contents),
    "one value of a tensor": (lambda: torch.zeros(2**16), lambda it: it[777].add_(1), torch.Tensor.tolist),
    "order of a tensor": (lambda: torch.arange(9.0), lambda it: it.copy_(it.roll(1)), torch.Tensor.tolist),
    "memory of a tensor": (lambda: torch.ones(3), lambda it: setattr(it, "data", it * 2), torch.Tensor.tolist),
    "array": (lambda: np.zeros(2**16), lambda it: np.add.at(it, 40_000, 1), np.ndarray.tolist),
    "generator": (torch.Generator, lambda it: torch.rand(1, generator=it), lambda it: it.get_state().tolist()),
    "random": (lambda: random.Random(0), random.Random.random, random.Random.getstate),
}


@pytest.mark.parametrize("kind", STATE)
@with_comfyui
def test_a_change_on_either_side_reaches_the_same_object_on_the_other(kind):
    make, change, read = STATE[kind]
    pair, alone = Pair(make()), make()
    there = pair.there
    assert there is not pair.here
    for changed, update, other in [(pair.here, pair.send, there), (there, pair.answer, pair.here)] * 2:
        before = read(other)
        change(changed)
        change(alone)
        update()
        assert read(other) == read(alone) != before
    assert pair.there is there


@with_comfyui
def test_shared_objects_and_cycles_keep_their_shape():
    (shared := []).append(shared)
    first, (second,) = Pair([shared, (shared,)]).there
    assert first is second is first[0]


@with_comfyui
def test_views_stay_views():
    table = torch.zeros(3, 4)
    pair = Pair([table, table[1], table.t()])
    pair.there[1].fill_(5)
    assert pair.there[0][1].tolist() == pair.there[2][:, 1].tolist() == [5] * 4
    pair.answer()
    assert table.sum(1).tolist() == [0, 20, 0]


@with_comfyui
def test_a_set_is_looped_over_in_the_hosts_order():
    # Its table stays large, so a set that is made of the same items has another order.
    here = set(range(1000))
    for each in here - {3, 500, 999, 64, 8}:
        here.remove(each)
    assert list(Pair(here).there) == list(here) != list(set(list(here)))  # noqa: C414


@with_comfyui
def test_what_has_not_changed_is_not_sent_again():
    pair = Pair([torch.rand(2**18), np.ones(2**18), *({"a": each} for each in range(500))])
    assert max(pair.send(), pair.send()) < 200
    pair.here[300]["a"] = "new"
    assert pair.send() < 400
    assert pair.there[300] == {"a": "new"}


@with_comfyui
def test_a_write_to_one_of_many_unused_tensors_is_noticed():
    pair = Pair([torch.zeros(2) for _ in range(500)])
    pair.send()
    pair.here[321].add_(1)
    pair.send()
    assert [at for at, each in enumerate(pair.there) if each.any()] == [321]


@with_comfyui
def test_what_nothing_reaches_is_dropped_on_both_sides():
    pair = Pair([])
    empty = set(pair.host.nodes)
    pair.here.append({"mask": torch.ones(4)})
    pair.send()
    assert set(pair.worker.nodes) == set(pair.host.nodes) > empty
    pair.here.clear()
    pair.send()
    assert set(pair.worker.nodes) == set(pair.host.nodes) == empty


@with_comfyui
def test_only_code_that_is_not_stocks_counts_as_a_packs():
    assert not Pair([torch.nn.GELU(), torch.relu, functools.partial(max, 1)]).host.pack_code()
    assert Pair([step := _counter()]).host.pack_code() == {step.__code__}


@with_comfyui
def test_an_object_that_cannot_cross_is_refused_only_when_it_is_used():
    from comfyui_parallel_dit.nodes.native.mirror.unavailable import UnavailableError

    there = Pair({"event": threading.Event(), "scale": 2}).there
    assert there["scale"] == 2
    with pytest.raises(UnavailableError, match="a thread"):
        there["event"].set()
