"""All of one model's weights on one worker."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..patches import Patches
from .flat_buffer import LocalBuffer, MakeBuffer
from .linear import StoredLinear
from .prefetch import Prefetcher
from .replicated import ReplicatedWeight
from .unit import FetchUnit


class WeightStore:
    def __init__(
        self,
        blocks: Sequence[tuple[nn.Module, FetchUnit]],
        others: Sequence[FetchUnit],
        replicated: Mapping[str, ReplicatedWeight],
        device: torch.device,
    ) -> None:
        """`blocks` are in the order that they run. `replicated` is by the names in the file."""
        self.units = [*(unit for _, unit in blocks), *others]
        self.replicated, self._device = replicated, device
        self.layers: dict[str, StoredLinear] = {layer.name: layer for unit in self.units for layer in unit.layers}
        # The patches' tensors, in host memory, by slot.
        self.patch_tensors: dict[str, Tensor] = {}
        self._shards = 1
        self._prefetcher = Prefetcher(device)
        following = [*(unit for _, unit in blocks), None][1:]
        # The module whose call needs each unit, and the unit to fetch meanwhile.
        self._users = [(module, unit, after) for (module, unit), after in zip(blocks, following, strict=True)]
        self._users += [(unit.layers[0], unit, None) for unit in others]
        self._hooks: list[RemovableHandle] = []

    @property
    def held_bytes(self) -> int:
        return sum(each.held_bytes for each in self.units) + sum(each.held_bytes for each in self.replicated.values())

    def set_patches(self, patches: Patches, slots: Sequence[str]) -> None:
        """The patches take effect at the next `place`. Held tensors that are not in `slots` are dropped."""
        everything: dict[str, StoredLinear | ReplicatedWeight] = {**self.layers, **self.replicated}
        for name, each in everything.items():
            each.set_patches(tuple(patches.get(name, ())))
        self.patch_tensors = {slot: self.patch_tensors[slot] for slot in slots}

    def place(
        self, shards: int, make_shard: MakeBuffer | None, kept_share: float, checkpoint: Callable[[str], object]
    ) -> None:
        """Bring the device up to date, touching only what has changed. `kept_share` of the movable bytes stay on it."""
        self.reset()
        if shards != self._shards:
            self.discard()
            self._shards = shards
        credit = 0.0
        for unit in self.units:
            # Kept units are spread among the streamed ones, so that the link is never idle for long.
            credit += kept_share * unit.size * unit.is_movable
            streamed = unit.is_movable and kept_share < 1 and credit < unit.size
            credit -= unit.size * (unit.is_movable and not streamed)
            if make_shard and unit.is_movable:
                unit.arrange(make_shard, self.patch_tensors, streamed, sharded=True)
            else:
                unit.arrange(
                    functools.partial(LocalBuffer, device=self._device), self.patch_tensors, streamed, sharded=False
                )
        self._install_hooks()
        for unit in self.units:
            checkpoint(f"loading {unit.name}")
            unit.fill()
        checkpoint("loading biases and norms")
        for each in self.replicated.values():
            each.fill(self._device, self.patch_tensors)

    def release(self, wanted: float) -> None:
        """Take at least that many bytes off the device. The next `place` reads only those again."""
        self.reset()
        for unit in sorted(self.units, key=lambda unit: not unit.is_movable):
            if wanted > 0:
                wanted -= unit.held_bytes
                unit.release()
        for each in self.replicated.values() if wanted > 0 else ():
            each.discard()

    def discard(self) -> None:
        self.reset()
        for unit in self.units:
            unit.discard()
        for each in self.replicated.values():
            each.discard()

    def reset(self) -> None:
        """Finish the fetches that a cancelled call left under way, and let go of what they brought."""
        self._prefetcher.close_all()

    def _install_hooks(self) -> None:
        """Hook only the modules that fetch or prefetch a unit, because a module with hooks is slower to call."""
        while self._hooks:
            self._hooks.pop().remove()
        for module, unit, following in self._users:
            if unit.is_fetched or (following and following.is_fetched):
                self._hooks.append(module.register_forward_pre_hook(functools.partial(self._enter, unit, following)))
                self._hooks.append(module.register_forward_hook(functools.partial(self._leave, unit)))

    def _enter(self, unit: FetchUnit, following: FetchUnit | None, *unused: Any) -> None:
        if unit.is_fetched:
            self._prefetcher.open(unit)
        if following and following.is_fetched:
            self._prefetcher.request(following)

    def _leave(self, unit: FetchUnit, *unused: Any) -> None:
        if unit.is_fetched:
            self._prefetcher.close(unit)
