"""`Heap`: the objects that two processes both have, by number. `update.py` keeps the two alike.

An object keeps its identity from call to call, and so does the state that a patch keeps in it.
"""

import functools
import gc
import itertools
import sys
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..fingerprints import as_plain, fingerprint, is_shell, weight_fingerprint
from ..mapped_file import MappedFile
from . import code
from .batches import Snapshot
from .classify import IMPORTED, LAYERS, MEMORIES, OPAQUE, REMOTE, STORAGES, WEIGHTS, Classifier
from .kinds import Kind, OrderedSet, State
from .opaque import pickle_opaque
from .origins import is_pack_code
from .tensors import LAYOUT
from .unused import call_at_first_use, note_use

# Immutable objects that lead to others.
_HOLDERS = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType, classmethod, staticmethod, property)
_TABLES = (dict, OrderedDict, list, set, OrderedSet)
# With more young objects than this, one search of all is cheaper than searching these at every call.
_MOST_YOUNG = 512
# With more tensors than this, those that nothing uses are no longer looked at.
_MOST_WATCHED = 128
# How many nodes share a `Snapshot`, and how often one may have changed to be among them.
_BATCH, _RESTLESS = 64, 8


class Node:
    __slots__ = ("_state", "batch", "changes", "fingerprint", "kind", "number", "parts", "value")

    def __init__(self, number: int, value: Any, kind: Kind) -> None:
        self.number, self.value, self.kind = number, value, kind
        self._state: State = {}
        # What it was made from, which it keeps alive. For a storage, a tensor of its bytes.
        self.parts: tuple[Any, ...] = ()
        self.fingerprint: Hashable = None
        self.batch: _Batch | None = None
        self.changes = 0

    @property
    def state(self) -> State:
        """What both sides take it to hold."""
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state
        if self.batch:
            self.batch.disband()


class _Batch:
    """Nodes that are left out of the search for changes until one of them differs."""

    def __init__(self, nodes: list[Node], heap: "Heap") -> None:
        self._nodes, self._heap = nodes, weakref.proxy(heap)
        instances = [node.value for node in nodes if isinstance(node.value, nn.Module | Tensor)]
        self.snapshot = Snapshot([node.value for node in nodes if type(node.value) in _TABLES], instances)
        for node in nodes:
            node.batch = self
            del heap.unbatched[node]
        heap.batches.add(self)

    def disband(self) -> None:
        self._heap.batches.remove(self)
        for node in self._nodes:
            node.batch, self._heap.unbatched[node] = None, None


def _suits_a_batch(node: Node) -> bool:
    kind = type(node.value)
    if kind in _TABLES:
        return kind is dict or not node.value or (kind is OrderedDict and len(node.value) < 2)
    return node.kind is LAYERS or node.kind is WEIGHTS


class Heap:
    def __init__(self, device: torch.device, is_worker: bool) -> None:
        """Whatever is on `device` here is on the other heap's there."""
        self.device, self.is_worker = device, is_worker
        self.nodes: dict[int, Node] = {}
        self.by_id: dict[int, Node] = {}
        self._by_kind: dict[Kind, dict[int, Node]] = defaultdict(dict)
        self.batches: set[_Batch] = set()
        # An ordered set of the other nodes, but for storages and tensors. Those are found by their kinds.
        self.unbatched: dict[Node, None] = {}
        self._most_unbatched = _BATCH
        self.classifier = Classifier()
        self.numbers = itertools.count(-1, -1) if is_worker else itertools.count()
        self.fetch: Callable[[Any], None] | None = None
        # Nodes that have changed since `collect` last looked at all, and those that are newer than that.
        self.touched: set[Node] = set()
        self._young: set[Node] = set()
        # The storages and their tensors that are left out of `_by_kind` until they are used.
        self._unused: dict[Node, Node] = {}
        # The model's and its LoRAs' tensors, and their storages, by `id`.
        self._weights: dict[int, Any] = {}
        # The nodes of that kind which are not among those, such as views. None until it is next needed.
        self._other_weights: list[Node] | None = None

    def add(self, node: Node) -> None:
        self.nodes[node.number] = self.by_id[id(node.value)] = self._by_kind[node.kind][node.number] = node
        self._young.add(node)
        if node.kind not in (STORAGES, REMOTE, self.classifier.tensors):
            self.unbatched[node] = None
        if node.kind is WEIGHTS:
            self._other_weights = None

    def drop(self, numbers: Iterable[int]) -> None:
        for node in filter(None, (self.nodes.pop(number, None) for number in numbers)):
            note_use(node.value)
            self._by_kind[node.kind].pop(node.number, None)
            # What is imported may have been sent again, under a new number.
            if self.by_id.get(key := id(node.value)) is node:
                for table in (self.by_id, self.classifier.namespace.tables, code.FIRST_IDS):
                    table.pop(key, None)
            if node.kind is WEIGHTS:
                self._other_weights = None
            if node.kind is STORAGES:
                self.classifier.shared.drop(node.value)
            self._young.discard(node)
            self._unused.pop(node, None)
            self.touched.discard(node)
            node.value, node.state, node.parts = None, {}, ()
            self.unbatched.pop(node, None)

    def of_kind(self, kind: Kind) -> Collection[Node]:
        return self._by_kind[kind].values()

    def make_ordinary(self, node: Node) -> None:
        """A remote tensor has been fetched. From now on both sides have its values."""
        del self._by_kind[REMOTE][node.number]
        node.kind, node.parts = self.classifier.tensors, ()
        self._by_kind[node.kind][node.number] = node

    def set_aside_unused(self) -> None:
        """Call it only when both sides agree on everything."""
        watched, heap = self._by_kind[self.classifier.tensors], weakref.ref(self)
        for node in list(watched.values()) if len(watched) > _MOST_WATCHED else ():
            layout = node.state.get(LAYOUT) if type(node.value) is Tensor and len(node.state) == 1 else None
            # Its users are the tensor, the layout's view, the storage's own object and its node's bytes.
            if layout and layout.storage.resizable() and torch._C._storage_Use_Count(layout.storage._cdata) == 4:
                del watched[node.number], self._by_kind[STORAGES][(storage := self.by_id[id(layout.storage)]).number]
                self._unused[storage] = node
                call_at_first_use(node.value, functools.partial(_watch_again, heap, node.number, storage.number))

    def watch_all(self) -> None:
        for node in list(self._unused.values()):
            note_use(node.value)

    def value_of(self, number: int) -> Any:
        """For an update that refers to it, and may be making a second view of a storage."""
        if tensor := self._unused.get(node := self.nodes[number]):
            note_use(tensor.value)
        return node.value

    def set_weights(self, tensors: Iterable[Tensor]) -> None:
        """These are compared once a run. Within a run, `WeightGuard` hears of a write."""
        self._weights, self._other_weights = {}, None
        for each in tensors:
            self._weights[id(each)] = each
            if not is_shell(each):
                storage = as_plain(each).untyped_storage()
                self._weights[id(storage)] = storage

    def is_weight(self, tensor: Tensor) -> bool:
        if id(tensor) in self._weights or self.is_worker or is_shell(tensor):
            return id(tensor) in self._weights
        plain = as_plain(tensor)
        return id(plain.untyped_storage()) in self._weights or MappedFile.holding(plain) is not None

    def changed(self, everything: bool = True) -> list[Node]:
        """Without `everything`, what has long been the same is not looked at. A later search still finds it."""
        for batch in [each for each in self.batches if everything and not each.snapshot.holds()]:
            batch.disband()
        nodes = itertools.chain(self.unbatched, self.of_kind(REMOTE), self.of_kind(self.classifier.tensors))
        found = [node for node in nodes if not node.kind.holds(node.value, node.state)]
        for node in found:
            node.changes += 1
        if len(self.unbatched) > self._most_unbatched:
            self._make_batches(set(found))
        # Every worker must number the new objects in these alike, whichever kinds it has met first.
        return sorted(found, key=lambda node: node.number)

    def _make_batches(self, changed: Collection[Node]) -> None:
        steady = [node for node in self.unbatched if node.changes < _RESTLESS and _suits_a_batch(node)]
        # Those that have just changed have their turn at the next search.
        waiting, steady = [node for node in steady if node in changed], [node for node in steady if node not in changed]
        for at in range(0, len(steady) - _BATCH + 1, _BATCH):
            _Batch(steady[at : at + _BATCH], self)
        self._most_unbatched = len(self.unbatched) - len(waiting) + _BATCH

    def rewritten(self, weights_too: bool = False) -> Iterator[Node]:
        """The storages, weights and opaque objects whose values have changed. Their fingerprints are renewed."""
        found = [(node, fingerprint(node.parts[0])) for node in self.of_kind(STORAGES)]
        found += [(node, pickle_opaque(self.classifier, node.value)) for node in self.of_kind(OPAQUE)]
        if not self.is_worker:
            found += [(node, weight_fingerprint(node.value)) for node in self._weights_to_compare(weights_too)]
        for node, now in found:
            if now != node.fingerprint:
                node.fingerprint = now
                yield node

    def _weights_to_compare(self, are_all_wanted: bool) -> Collection[Node]:
        if self._other_weights is None:
            self._other_weights = [node for node in self.of_kind(WEIGHTS) if id(node.value) not in self._weights]
        return self.of_kind(WEIGHTS) if are_all_wanted else self._other_weights

    def settle(self) -> None:
        """Take the present state as agreed, without telling the other side."""
        for node in self.changed():
            node.state = dict(node.kind.read(node.value))
        list(self.rewritten())

    def pack_code(self) -> frozenset[Hashable]:
        """The functions and classes here that are neither ComfyUI's nor torch's."""
        sent = (each.value for each in self.of_kind(self.classifier.function))
        imported = (each.value for each in self.of_kind(IMPORTED) if not isinstance(each.value, types.ModuleType))
        return frozenset([*(each.__code__ for each in sent if is_pack_code(each.__globals__)), *imported])

    def collect(self, lasting: Any, passing: Any, everything: bool) -> list[int]:
        """Drop what the two roots no longer reach, and return its numbers.

        What `lasting` reached when `everything` was last asked for is taken to be still in use, which saves a search.
        """
        if everything or len(self._young) > _MOST_YOUNG:
            self._young, self.touched = set(self.nodes.values()), set()
            self._young -= self._reached([lasting])
        roots = [lasting, passing, *(tuple(each.state.items()) for each in self.touched - self._young)]
        unreached = self._young - self._reached(roots)
        numbers = [node.number for node in unreached if node.kind not in (REMOTE, MEMORIES)]
        self.drop(numbers)
        # Code in this process may have taken a remote tensor. The two references are the node's and the argument.
        remote = [node.number for node in unreached if node.kind is REMOTE and sys.getrefcount(node.value) <= 2]
        self.drop(remote)
        in_use = {id(node.parts[0]) for node in self.of_kind(REMOTE)}
        memories = [node.number for node in unreached if node.kind is MEMORIES and id(node.value) not in in_use]
        self.drop(memories)
        return [*numbers, *remote, *memories]

    def _reached(self, stack: list[Any]) -> set[Node]:
        """The young nodes that these values lead to."""
        reached = set()
        while stack:
            if node := self.by_id.get(id(value := stack.pop())):
                if node in self._young and node not in reached:
                    reached.add(node)
                    stack += (*node.parts, *node.state, *node.state.values())
            elif issubclass(type(value), _HOLDERS):
                stack += gc.get_referents(value)
        return reached


def _watch_again(reference: "weakref.ref[Heap]", *numbers: int) -> None:
    if heap := reference():
        for node in filter(None, map(heap.nodes.get, numbers)):
            heap._by_kind[node.kind][node.number] = node
            heap._unused.pop(node, None)
