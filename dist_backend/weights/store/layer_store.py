"""The layers of a host's model that are sharded or offloaded. The host's own code patches them and computes with them.

A layer is fetched with the others of its block, one block ahead. Asked for at any other time, it is loaded afresh.
"""

import functools
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ...planning.placement import Footprint
from .flat_buffer import ALIGNMENT, FlatBuffer, LocalBuffer, MakeBuffer
from .packed_layer import Form, Layer, Values, forms_of, plain_tensors, sources_of
from .prefetch import Prefetcher

# Gathering a smaller layer on its own would cost more time than its memory is worth.
_SMALLEST_SHARDED = 2**20

# Takes the activity, and how many checkpoints to expect. A cancel stops the loading here.
Checkpoint = Callable[[str, int], None]


class OwnPlacement(NamedTuple):
    """One worker's part of a placement."""

    # None for whole weights.
    make_shard: MakeBuffer | None = None
    # The share that this worker keeps, and the least that any does.
    kept: float = 1
    least_kept: float = 1
    # The numbers of this stage's blocks, among those that stages share out. None if there are no stages.
    stage: range | None = None


class _Unit:
    """One block's layers, or a single layer outside the blocks."""

    def __init__(self, name: str, layers: Sequence[Layer], is_block: bool, store: "LayerStore") -> None:
        self.name, self.layers, self.is_block = name, layers, is_block
        self.size = sum(each.size + 4 * ALIGNMENT for each in layers)
        self.is_streamed = False
        self._forms_of, self._device = store.forms, store.device
        self._flat: FlatBuffer | None = None
        # A layer's tensors are written one after another.
        self._load: Any = functools.lru_cache(1)(_loaded)
        # The versions that the buffer is for, and while it is open their values.
        self._versions: list[Hashable] = []
        self.values: dict[Layer, tuple[Hashable, Values]] = {}

    @property
    def held_bytes(self) -> int:
        return self._flat.held_bytes if self._flat else 0

    @property
    def version(self) -> object:
        return self._versions

    def arrange(self, make_buffer: MakeBuffer) -> None:
        self._make_buffer = make_buffer

    def fill(self) -> None:
        """Write this worker's share of whatever is absent or out of date."""
        if (versions := [each.version for each in self.layers]) != self._versions or not self._flat:
            self._versions = versions
            self._forms = list(map(self._forms_of, self.layers))
            each_layer = (sources_of(*each, self._load) for each in zip(self.layers, self._forms, strict=True))
            items = dict(enumerate(each for sources in each_layer for each in sources))
            if self._flat and [each.size for each in self._flat.items.values()] == [
                each.size for each in items.values()
            ]:
                self._flat.items = items
            else:
                self.empty()
                self._flat = FlatBuffer(items, self._make_buffer)
        with torch.autocast(self._device.type, enabled=False):
            self._flat.fill()
        self._load.cache_clear()

    def empty(self) -> None:
        if self._flat:
            self._flat.empty()

    def discard(self) -> None:
        self.empty()
        self._flat = None

    def request(self) -> None:
        if self.is_streamed or not self.held_bytes or self._versions != [each.version for each in self.layers]:
            self.fill()
        assert self._flat is not None
        self._flat.buffer.request()

    def open(self) -> None:
        assert self._flat is not None
        tensors = iter(self._flat.open().values())
        for layer, version, forms in zip(self.layers, self._versions, self._forms, strict=True):
            self.values[layer] = version, {name: form.filled(tensors) for name, form in forms.items()}

    def close(self) -> None:
        self.values = {}
        if self._flat:
            self._flat.buffer.close()
        if self.is_streamed:
            self.empty()


def _loaded(layer: Layer) -> Values:
    return layer.load()


def _left_out(units: Sequence[_Unit], room: float) -> list[_Unit]:
    """Those that do not fit. They are spread among the others, so that the link is never idle for long."""
    total, credit, found = sum(each.size for each in units), 0.0, []
    for unit in units if room < total else ():
        credit += unit.size * room / total
        if credit < unit.size:
            found.append(unit)
        else:
            credit -= unit.size
    return found


class LayerStore:
    def __init__(
        self,
        blocks: Mapping[str, Sequence[Layer]],
        others: Mapping[str, Layer],
        device: torch.device,
        staged: Sequence[str],
    ) -> None:
        """`staged` are the blocks that stages share out, in order."""
        self.device, self._prefetcher, self._staged = device, Prefetcher(device), staged
        self._forms: dict[Hashable, dict[str, Form]] = {}
        self._units = [_Unit(name, layers, True, self) for name, layers in blocks.items() if layers]
        self._units += [_Unit(name, [layer], False, self) for name, layer in others.items()]
        self.layers = {layer.module: layer for unit in self._units for layer in unit.layers}
        # Of those that are fetched for each use: the blocks' by their names, and all by their modules.
        self._blocks: dict[str, _Unit] = {}
        self._fetched: dict[nn.Module, _Unit] = {}
        # Another stage's layers, which are never kept.
        self._absent: set[nn.Module] = set()
        # Which block came after each at the last call. The first comes after "".
        self._following: dict[str, str] = {}
        self._make_shard: MakeBuffer | None = None
        self.begin_call()

    @property
    def held_bytes(self) -> int:
        return sum(each.held_bytes for each in self._units)

    @property
    def is_sharded(self) -> bool:
        return self._make_shard is not None

    def footprint(self, fixed: int, scratch: int, parts: int) -> Footprint:
        """Under tensor parallel, each worker has one of so many `parts` of the blocks."""
        sizes = {each.name: each.size // (parts if each.is_block else 1) for each in self._units}
        largest, blocks = max((each.size for each in self._units), default=0), [sizes.get(n, 0) for n in self._staged]
        return Footprint(fixed, sum(sizes.values()), largest, scratch, 0, blocks=blocks)

    def forms(self, layer: Layer) -> dict[str, Form]:
        if stored := layer.as_stored():
            return forms_of(stored)
        if (kind := layer.kind) not in self._forms:
            self._forms[kind] = forms_of(layer.load())
        return self._forms[kind]

    def arrange(self, own: OwnPlacement) -> set[nn.Module]:
        """Decide what is fetched for each use, and return those layers. The host keeps the others on the device.

        Workers must record their blocks alike. So what one of them streams, all fetch, if only from their own device.
        """
        self.reset()
        is_alike, self._make_shard = own.make_shard is self._make_shard, own.make_shard
        absent = {name for at, name in enumerate(self._staged) if own.stage is not None and at not in own.stage}
        units = [each for each in self._units if each.name not in absent]
        streamed_by_any = _left_out(units, own.least_kept * sum(each.size for each in units))
        spare = own.kept * sum(each.size for each in units) - sum(u.size for u in units if u not in streamed_by_any)
        streamed = _left_out(streamed_by_any, spare) if own.kept < 1 else ()
        self._blocks, self._fetched = {}, {}
        for unit in self._units:
            unit.is_streamed = unit in streamed
            make_shard = own.make_shard if unit.is_block or unit.size >= _SMALLEST_SHARDED else None
            unit.arrange(make_shard or functools.partial(LocalBuffer, device=self.device))
            is_fetched = unit.name not in absent and (make_shard or unit in streamed_by_any)
            if not (is_alike and is_fetched) or unit.is_streamed:
                unit.discard()
            if is_fetched:
                self._fetched |= dict.fromkeys((each.module for each in unit.layers), unit)
                self._blocks |= {unit.name: unit} if unit.is_block else {}
        self._absent = {each.module for unit in self._units if unit.name in absent for each in unit.layers}
        names = [each.name for each in units if each.is_block]
        self._following = dict(zip(["", *names], names, strict=False))
        return {*self._fetched, *self._absent}

    def fill(self, checkpoint: Checkpoint, others: Sequence[Callable[[], object]]) -> None:
        """`others` each load a part of what stays on the device, and come first."""
        units = dict.fromkeys(self._fetched.values())
        for load in others:
            checkpoint("loading weights", len(others) + len(units))
            load()
        for unit in units:
            checkpoint(f"loading {unit.name}", len(others) + len(units))
            if not unit.is_streamed:
                unit.fill()

    def release(self, wanted: float) -> int:
        """Take that many bytes off the device, or all. `fill` brings back only those."""
        self.reset()
        freed = 0
        for unit in self._units:
            if freed < wanted:
                freed += unit.held_bytes
                unit.empty()
        return freed

    def reset(self) -> None:
        self._prefetcher.close_all()

    def begin_call(self) -> None:
        self.reset()
        self._block = ""
        # A hash of the shards that the call has gathered, in which all workers must agree.
        self.history = 0

    def enter(self, block: str) -> None:
        """A block is about to run."""
        if self._blocks:
            self._following[self._block], self._block = block, block
            self._prefetcher.close_all(but=(unit := self._blocks.get(block)))
            if unit:
                self._open(unit)
            if following := self._blocks.get(self._following.get(block, "")):
                self._prefetcher.request(following)

    def _open(self, unit: _Unit) -> None:
        self.history = zlib.crc32(unit.name.encode(), self.history) if self.is_sharded else 0
        self._prefetcher.open(unit)

    def is_fetched(self, module: nn.Module) -> bool:
        return module in self._fetched or module in self._absent

    def values(self, module: nn.Module) -> Values:
        layer, unit = self.layers[module], self._fetched.get(module)
        if unit and not unit.is_block and self.is_sharded and unit.size >= _SMALLEST_SHARDED:
            self._open(unit)
            # Nothing says when the layer has finished, so it gets a copy.
            values = {
                name: Form.of(each).filled(part.clone() for part in plain_tensors(each))
                for name, each in unit.values[layer][1].items()
            }
            self._prefetcher.close(unit)
            return values
        version, values = unit.values.get(layer, (None, None)) if unit else (None, None)  # type: ignore[assignment]
        return values if values and version == layer.version else layer.load()
