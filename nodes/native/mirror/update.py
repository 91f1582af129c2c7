"""An update makes the objects that are new to the other side's heap, and then sets what has changed in any."""

import io
import pickle
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....dist_backend.sharded_tensor.tensor import ShardedTensor
from ..fingerprints import bytes_of, fingerprint, weight_fingerprint
from . import code, remote, tensors
from .classify import MEMORIES, OPAQUE, REMOTE, STAYS, STORAGES, WEIGHTS
from .heap import Heap, Node
from .kinds import Kind, MirrorError, OrderedSet, Recipe, State
from .opaque import Pickler, load_opaque, pickle_opaque
from .origins import OWN_PACKAGE, is_own
from .unavailable import Unavailable
from .unused import note_use

# The kinds that an object's class does not show.
_ROLES = (WEIGHTS, REMOTE, MEMORIES)
_NOTHING = Kind()


class Update(NamedTuple):
    pickled: bytes
    blobs: Sequence[Tensor]


class Writer:
    """Writes one update."""

    def __init__(self, heap: Heap, may_keep: bool = False) -> None:
        """With `may_keep`, a worker keeps the sharded tensors, and the large ones among the changes, to itself."""
        self._heap, self._file, self._may_keep = heap, io.BytesIO(), may_keep
        # Weakly, or all that was pickled would stay on the device until garbage is next collected.
        refer = weakref.WeakMethod(self._refer)
        self._pickler = Pickler(self._file, lambda value: refer()(value))  # type: ignore[misc]
        self._blobs: list[Tensor] = []
        self._pending: list[Node] = []
        self._names = len(heap.classifier.namespace.names)
        self._keeps_large = False
        # Each changed node's state before this update.
        self.earlier: dict[Node, State] = {}
        # The numbers of the nodes that the other side must already have.
        self.named: set[int] = set()

    def value(self, value: Any) -> None:
        self._keeps_large = False
        self._pickler.dump((True, value))
        self._drain()

    def changes(self, nodes: Iterable[Node]) -> None:
        self._keeps_large = self._may_keep
        self._pending += nodes
        self._drain()

    def values_of(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.kind is OPAQUE:
                raise MirrorError(f"a patch that changes a {type(node.value).__name__} from step to step")
            values = tensors.blob_of(node.value) if node.kind is STORAGES else tensors.Values(node.value)
            self.named.add(node.number)
            self._pickler.dump((False, ((node.number, ((tensors.VALUES, values),)),)))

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
                    self.named.add(node.number)
                    self.earlier.setdefault(node, node.state)
                    heap.touched.add(node)
                node.state = now
            self._pickler.dump((False, tuple(records)))
            if not self._pending and self._names != len(namespace.names):
                self._names = len(namespace.names)
                self._pending += filter(None, map(heap.by_id.get, namespace.tables))
                self._pickler.dump((False, _Imports(code.modules_named(namespace.names, least_parts=2))))

    def _refer(self, value: Any) -> Any:
        """A node's number, or a tuple that `_Reader.persistent_load` understands, or None to pickle it in place."""
        heap = self._heap
        if node := heap.by_id.get(id(value)):
            self.named.add(node.number)
            return node.number
        # Another heap may have set it aside.
        note_use(value)
        if (cls := type(value)) is torch.device:
            return ("device",) if value in (heap.device, torch.device(heap.device.type)) else None
        if cls is _New:
            return value.reference
        if cls is tensors.Blob:
            self._blobs.append(value.data)
            return "blob", len(self._blobs) - 1
        if cls is tensors.Layout and self._is_remote(value.storage):
            raise MirrorError("a patch that gives one tensor the memory of another that it has made in the workers")
        if cls is tensors.Values or cls is tensors.Layout:
            return "call", *value.recipe()
        if (kind := heap.classifier.kind_of(value)) is None:
            is_named = cls is types.FunctionType or issubclass(cls, type)
            is_ours = is_named and is_own(value.__module__)
            return ("own", value.__module__.removeprefix(OWN_PACKAGE), value.__qualname__) if is_ours else None
        return self._new(value, self._role_of(value) if kind is heap.classifier.tensors else kind)

    def _new(self, value: Any, kind: Kind) -> tuple[Any, ...]:
        heap = self._heap
        node = Node(next(heap.numbers), value, kind)
        make, parts = self._recipe(node)
        node.parts = _kept_parts(node, parts, heap)
        if kind is REMOTE and id(parts[0]) not in heap.by_id:
            parts = _New(self._new(parts[0], MEMORIES)), *parts[1:]
        if kind is heap.classifier.tensors and type(parts[1]) is tensors.Layout and type(value) is not ShardedTensor:
            node.state = {tensors.LAYOUT: parts[1]}
        heap.add(node)
        self._pending.append(node)
        return "new", node.number, _ROLES.index(kind) if kind in _ROLES else None, id(value), make, parts

    def _is_remote(self, memory: Any) -> bool:
        return (node := self._heap.by_id.get(id(memory))) is not None and node.kind is MEMORIES

    def _role_of(self, tensor: Tensor) -> Kind:
        if self._may_keep and (memory := remote.memory_of(tensor)) is not None:
            is_new = id(memory) not in self._heap.by_id and (self._keeps_large or type(tensor) is ShardedTensor)
            if self._is_remote(memory) or (is_new and remote.is_worth_keeping(memory)):
                return REMOTE
        return WEIGHTS if self._heap.is_weight(tensor) else self._heap.classifier.tensors

    def _recipe(self, node: Node) -> Recipe:
        value = node.value
        if node.kind is OPAQUE:
            parts: list[Any] = []
            node.fingerprint = pickled = pickle_opaque(self._heap.classifier, value, parts)
            return STAYS.recipe(value) if pickled is None else (load_opaque, (pickled, *parts))
        if type(value) is set and not self._heap.is_worker:
            return OrderedSet, ()
        recipe = node.kind.recipe(value)
        if node.kind is STORAGES:
            node.fingerprint = fingerprint(bytes_of(value))
        elif node.kind is WEIGHTS:
            node.fingerprint = weight_fingerprint(value)
        return recipe


def _kept_parts(node: Node, parts: tuple[Any, ...], heap: Heap) -> tuple[Any, ...]:
    """The values that a tensor was made from must not outlive a move to the device."""
    if node.kind is STORAGES:
        return (bytes_of(node.value),)
    return parts[:1] if node.kind in (WEIGHTS, REMOTE, heap.classifier.tensors) else parts


class _New(NamedTuple):
    """A node that has been made before the pickler has come to it."""

    reference: tuple[Any, ...]


class _Imports(tuple[str, ...]):
    """Arrives as no changes, once these modules have been imported."""

    def __reduce__(self) -> Recipe:
        return _import, tuple(self)


def _import(*names: str) -> tuple[()]:
    for name in names:
        code.import_module(name, is_relative=False)
    return ()


def read_update(heap: Heap, update: Update, before_change: Callable[[Node], None] = lambda node: None) -> list[Any]:
    """Apply an update, and return the values that were written to it."""
    reader, values, changes = _Reader(heap, update), [], []
    while (record := reader.load()) is not None:
        is_value, content = record
        if is_value:
            values.append(content)
        else:
            changes += [(heap.nodes[number], items) for number, items in content]
    made = set(reader.made)
    for node, items in sorted(changes, key=lambda each: each[0].kind.order):
        note_use(node.value)
        if node.kind is REMOTE:
            heap.make_ordinary(node)
        if type(node.value) is not Unavailable:
            if node not in made:
                before_change(node)
            node.kind.apply(node.value, items)
            heap.touched.add(node)
    for node in (*reader.made, *(node for node, _ in changes)):
        node.state = dict(node.kind.read(node.value))
        if node.kind is OPAQUE:
            node.fingerprint = pickle_opaque(heap.classifier, node.value)
        elif node.kind is STORAGES:
            node.parts = (bytes_of(node.value),)
            node.fingerprint = fingerprint(node.parts[0])
    tensors.forget_files()
    return values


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
                return heap.value_of(reference)
            case ("device",):
                return heap.device
            case ("blob", index):
                return self._blobs[index]
            case ("call", function, arguments):
                return function(*arguments)
            case ("own", module, name):
                return code.find(module, name, is_relative=True)
        _, number, role, first_id, make, parts = reference
        try:
            value = make(*parts)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            value = Unavailable(f"an object that could not be made there ({error!r:.200})")
        if make is code.new_namespace:
            heap.classifier.namespace.add(value)
        if type(value) is Unavailable:
            kind = _NOTHING
        else:
            kind = _ROLES[role] if role is not None else heap.classifier.kind_of(value) or _NOTHING
        if kind is REMOTE:
            value.fetch = heap.fetch
        if heap.is_worker:
            code.FIRST_IDS[id(value)] = first_id
        heap.add(node := Node(number, value, kind))
        node.parts = _kept_parts(node, parts, heap)
        self.made.append(node)
        return value
