"""`Heap`: the objects that two processes both have, by number, and the updates that keep them alike.

An update makes the objects that are new to the other side, and then sets what has changed in any. So an object keeps
its identity from call to call, and so does the state that a patch keeps in it.
"""

import gc
import io
import itertools
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from . import code, tensors
from .classify import CONTAINERS, IMMUTABLE, OPAQUE, STAYS, TENSORS, Classifier
from .kinds import Kind, Recipe, State
from .origins import OWN_PACKAGE, is_own
from .unavailable import Unavailable

# A tensor up to this size is cheap to watch, and one that a worker makes is sent at once.
_SMALL_BYTES = 2**18
# Immutable objects that lead to others.
_HOLDERS = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType, classmethod, staticmethod, property)


class MirrorError(Exception):
    """An object has changed in a way that cannot be passed on."""


@dataclass(slots=True, eq=False)
class Node:
    number: int
    value: Any
    kind: Kind
    state: State = field(default_factory=dict)
    # What it was made from, which it keeps alive.
    parts: tuple[Any, ...] = ()
    fingerprint: Hashable = None
    # A weight's values are compared once a run, and not at each call.
    is_weight: bool = False
    # It is a tensor that only the workers hold.
    is_remote: bool = False


class Update(NamedTuple):
    pickled: bytes
    blobs: Sequence[Tensor]


class Heap:
    def __init__(self, device: torch.device, is_worker: bool) -> None:
        """Whatever is on `device` here is on the other heap's there."""
        self.device, self.is_worker = device, is_worker
        self.nodes: dict[int, Node] = {}
        self.by_id: dict[int, Node] = {}
        self.classifier = Classifier()
        self.numbers = itertools.count(-1, -1) if is_worker else itertools.count()
        self.fetch: Callable[[Any], Tensor] | None = None
        # Nodes that have changed since `collect` last looked at all, and those that are newer than that.
        self.touched: set[Node] = set()
        self.young: set[Node] = set()

    def add(self, node: Node) -> None:
        self.nodes[node.number] = self.by_id[id(node.value)] = node
        self.young.add(node)

    def drop(self, numbers: Iterable[int]) -> None:
        for node in filter(None, (self.nodes.pop(number, None) for number in numbers)):
            self.by_id.pop(id(node.value), None)
            self.classifier.namespace.tables.pop(id(node.value), None)
            self.young.discard(node)
            self.touched.discard(node)

    def changed(self) -> list[Node]:
        return [node for node in self.nodes.values() if not node.kind.holds(node.value, node.state)]

    def rewritten(self, weights_too: bool) -> Iterator[Node]:
        """The tensors and the opaque objects whose values have changed. Their fingerprints are brought up to date."""
        for node in [each for each in self.nodes.values() if each.kind is TENSORS or each.kind is OPAQUE]:
            if node.kind is OPAQUE:
                now: Hashable = _pickle_opaque(self.classifier, node.value)
            elif (node.is_weight and not weights_too) or (node.is_remote and self.is_worker):
                continue
            else:
                now = tensors.fingerprint(node.value, node.is_weight)
            if now != node.fingerprint:
                node.fingerprint = now
                yield node

    def settle(self) -> None:
        """Take the present state as agreed, without telling the other side."""
        for node in self.changed():
            node.state = dict(node.kind.read(node.value))
        list(self.rewritten(weights_too=False))

    def watch(self, node: Node) -> None:
        """Take a tensor's present values as agreed."""
        node.fingerprint = tensors.fingerprint(node.value, node.is_weight)

    def collect(self, lasting: Any, passing: Any, everything: bool) -> list[int]:
        """Drop what the two roots no longer reach, and return its numbers.

        What `lasting` reached when `everything` was last asked for is taken to be still in use, which saves a search.
        """
        if everything:
            self.young, self.touched = set(self.nodes.values()), set()
            self.young -= self._reached([lasting])
        roots = [lasting, passing, *(tuple(each.state.items()) for each in self.touched - self.young)]
        self.drop(numbers := [node.number for node in self.young - self._reached(roots)])
        return numbers

    def _reached(self, stack: list[Any]) -> set[Node]:
        """The young nodes that these values lead to."""
        reached = set()
        while stack:
            if node := self.by_id.get(id(value := stack.pop())):
                if node in self.young and node not in reached:
                    reached.add(node)
                    stack += (*node.parts, *node.state, *node.state.values())
            elif issubclass(type(value), _HOLDERS):
                stack += gc.get_referents(value)
        return reached

    def remote_in_use(self) -> list[tensors.RemoteTensor]:
        """The tensors of the workers that some object still refers to."""
        if not (remote := [node for node in self.nodes.values() if node.is_remote]):
            return []
        reached = self._reached([tuple(each.kind.read(each.value).values()) for each in self.touched])
        return [node.value for node in remote if node in reached or node not in self.young]

    def writer(self) -> "_Writer":
        return _Writer(self)

    def read(self, update: Update, before_change: Callable[[Node], None] = lambda node: None) -> list[Any]:
        """Apply an update, and return the values that were written to it."""
        reader, values, changes = _Reader(self, update), [], []
        while (record := reader.load()) is not None:
            is_value, content = record
            if is_value:
                values.append(content)
            else:
                changes += [(self.nodes[number], items) for number, items in content]
        for node, items in sorted(changes, key=lambda each: each[0].kind.order):
            if type(node.value) is not Unavailable:
                before_change(node)
                node.kind.apply(node.value, items)
                self.touched.add(node)
        for node in (*reader.made, *(node for node, _ in changes)):
            node.state = dict(node.kind.read(node.value))
            if node.kind is OPAQUE:
                node.fingerprint = _pickle_opaque(self.classifier, node.value)
            elif node.kind is TENSORS and not (self.is_worker and (node.is_weight or node.is_remote)):
                self.watch(node)
        tensors.forget_files()
        return values


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any]) -> None:
        self._refer = refer
        super().__init__(file)

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in IMMUTABLE else self._refer(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return code.module_recipe(value.__name__)
        if isinstance(value, types.CodeType):
            # cloudpickle would drop its file's name, which tracebacks show and Triton reads the source by.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Writer:
    """Writes one update."""

    def __init__(self, heap: Heap) -> None:
        self._heap, self._file = heap, io.BytesIO()
        # Weakly, or all that was pickled would stay on the device until garbage is next collected.
        refer = weakref.WeakMethod(self._refer)
        self._pickler = _Pickler(self._file, lambda value: refer()(value))  # type: ignore[misc]
        self._blobs: list[Tensor] = []
        self._pending: list[Node] = []
        self._names = len(heap.classifier.namespace.names)
        self._are_weights = self._may_stay = False
        # Each changed node's state before this update.
        self.earlier: dict[Node, State] = {}

    def value(self, value: Any, are_weights: bool = False) -> None:
        """With `are_weights`, the large tensors that this is the first to reach count as weights."""
        self._are_weights, self._may_stay = are_weights, False
        self._pickler.dump((True, value))
        self._drain()

    def changes(self, nodes: Iterable[Node], are_weights: bool = False) -> None:
        self._are_weights, self._may_stay = are_weights, self._heap.is_worker
        self._pending += nodes
        self._drain()

    def values_of(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.kind is OPAQUE:
                raise MirrorError(f"a patch that changes a {type(node.value).__name__} from step to step")
            self._pickler.dump((False, ((node.number, ((tensors.VALUES, tensors.Values(node.value)),)),)))

    def finish(self) -> Update:
        self._pickler.dump(None)
        return Update(self._file.getvalue(), self._blobs)

    def _drain(self) -> None:
        heap, namespace = self._heap, self._heap.classifier.namespace
        while self._pending:
            batch, self._pending, records = self._pending, [], []
            for node in batch:
                now = dict(node.kind.read(node.value))
                if (now or node.state) and (items := tuple(node.kind.changes(node.state, now))):
                    records.append((node.number, items))
                    self.earlier.setdefault(node, node.state)
                    heap.touched.add(node)
                node.state = now
            self._pickler.dump((False, tuple(records)))
            if not self._pending and self._names != len(namespace.names):
                self._names = len(namespace.names)
                self._pending += filter(None, map(heap.by_id.get, namespace.tables))
                self._pickler.dump((False, _Imports(self._submodules())))

    def _submodules(self) -> tuple[str, ...]:
        """Modules such as `comfy.ldm.flux.math`, which a pack's code may reach through `comfy` with no import."""
        names = self._heap.classifier.namespace.names
        found = (name for name in list(sys.modules) if "." in name and names.issuperset(name.split(".")))
        return tuple(name for name in found if code.is_importable(name) and not is_own(name))

    def _refer(self, value: Any) -> Any:
        """A node's number, or a tuple that `_Reader.persistent_load` understands, or None to pickle it in place."""
        heap, cls = self._heap, type(value)
        if node := heap.by_id.get(id(value)):
            return node.number
        if cls is torch.device:
            return ("device",) if value in (heap.device, torch.device(heap.device.type)) else None
        if cls is tensors.Blob:
            self._blobs.append(value.data)
            return "blob", len(self._blobs) - 1
        if cls is tensors.Values:
            return "call", *value.recipe()
        if (kind := heap.classifier.kind_of(value)) is None:
            is_named = cls is types.FunctionType or issubclass(cls, type)
            is_ours = is_named and is_own(value.__module__)
            return ("own", value.__module__.removeprefix(OWN_PACKAGE), value.__qualname__) if is_ours else None
        node = Node(next(heap.numbers), value, kind)
        make, node.parts = self._recipe(node)
        heap.add(node)
        self._pending.append(node)
        return "new", node.number, node.is_weight, make, node.parts

    def _recipe(self, node: Node) -> Recipe:
        value = node.value
        if node.kind is OPAQUE:
            parts: list[Any] = []
            node.fingerprint = pickled = _pickle_opaque(self._heap.classifier, value, parts)
            if pickled is None:
                return STAYS.recipe(value)
            return _load_opaque, (pickled, *parts)
        if type(value) is tensors.RemoteTensor and value.value is None:
            return Unavailable, ("a tensor that was kept in workers that have stopped since",)
        if node.kind is TENSORS:
            is_large = type(value) is not Tensor or value.nbytes > _SMALL_BYTES
            if self._may_stay and is_large:
                node.is_remote = True
                return tensors.remote_recipe(value)
            node.is_weight = isinstance(value, torch.nn.Parameter) or (self._are_weights and value.numel() > 1024)
            node.fingerprint = tensors.fingerprint(value, node.is_weight)
        return node.kind.recipe(value)


def _pickle_opaque(classifier: Classifier, value: Any, parts: list[Any] | None = None) -> bytes | None:
    """Its own pickle, or None if it has none. The nodes inside it are put in `parts`, and pickled as indices."""
    file, found = io.BytesIO(), [] if parts is None else parts

    def refer(inner: Any) -> int | None:
        if inner is value or type(inner) in CONTAINERS:
            return None
        kind = classifier.kind_of(inner)
        if type(inner) is not torch.device and (kind is None or kind is OPAQUE):
            return None
        found.append(inner)
        return len(found) - 1

    try:
        (pickler := _Pickler(file, refer)).fast = True
        pickler.dump(value)
    except Exception:
        return None
    return file.getvalue()


class _Imports(tuple[str, ...]):
    """Arrives as no changes, once these modules have been imported."""

    def __reduce__(self) -> Recipe:
        return _import, tuple(self)


def _import(*names: str) -> tuple[()]:
    for name in names:
        code.import_module(name, is_relative=False)
    return ()


def _load_opaque(pickled: bytes, *parts: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        persistent_load = parts.__getitem__

    return Unpickler(io.BytesIO(pickled)).load()


class _Reader(pickle.Unpickler):
    def __init__(self, heap: Heap, update: Update) -> None:
        self._heap, self._blobs = heap, update.blobs
        self.made: list[Node] = []
        super().__init__(io.BytesIO(update.pickled))

    def find_class(self, module: str, name: str) -> Any:
        return code.find(module, name, is_relative=False)

    def persistent_load(self, reference: Any) -> Any:
        heap = self._heap
        match reference:
            case int():
                return heap.nodes[reference].value
            case ("device",):
                return heap.device
            case ("blob", index):
                return self._blobs[index]
            case ("call", function, arguments):
                return function(*arguments)
            case ("own", module, name):
                return code.find(module, name, is_relative=True)
        _, number, is_weight, make, parts = reference
        try:
            value = make(*parts)
        except Exception as error:
            value = Unavailable(f"an object that could not be made there ({error!r:.200})")
        if make is code.new_namespace:
            heap.classifier.namespace.add(value)
        kind = Kind() if type(value) is Unavailable else heap.classifier.kind_of(value) or Kind()
        # The values that a tensor was made from must not outlive a move to the device.
        node = Node(number, value, kind, {}, parts[:1] if kind is TENSORS else parts, is_weight=is_weight)
        if type(value) is tensors.RemoteTensor and heap.fetch:
            node.is_remote, value.fetch = True, heap.fetch
        heap.add(node)
        self.made.append(node)
        return value
