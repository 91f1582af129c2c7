"""A loaded VAE, and running it on this worker's band of a picture or on whole tiles."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..models.autoencoders import build_on_meta
from ..parallel.bands import Bands
from ..parallel.mesh import Mesh
from ..planning.cost import Split
from ..protocol.messages import RunVae
from ..utils.shares import shares, take
from ..weights.header import Header
from ..weights.store.replicated import ReplicatedWeight
from ..weights.store.weight_store import WeightStore
from .conv3d import DirectConv3d, wastes_memory
from .model_runner import Checkpoint
from .progress import Stop


class TileRunner:
    """A model that keeps no state between calls, and that each worker can run on whole tiles."""

    tensor = 1

    def __init__(self, activity: str, device: torch.device, checkpoint: Checkpoint) -> None:
        self._activity, self._device, self._checkpoint, self._peers = activity, device, checkpoint, slice(None)

    def _before_block(self, *unused: Any) -> None:
        if not self._checkpoint(self._activity, self._peers):
            raise Stop

    def reset(self) -> None:
        """There is nothing to reset."""

    end_run = forget_weights = reset

    def _own_tiles(self, function: Callable[[Tensor], Tensor], request: RunVae, rank: int) -> list[Tensor | None]:
        self._peers = slice(rank, rank + 1)
        tiles = zip(request.tensors, request.owners or (), strict=True)
        return [function(tile.to(self._device)).cpu() if owner == rank else None for tile, owner in tiles]


class VaeRunner(TileRunner):
    def __init__(self, header: Header, dtype: torch.dtype, device: torch.device, checkpoint: Checkpoint) -> None:
        super().__init__("in the VAE", device, checkpoint)
        kind, module, rows_by_name = build_on_meta(header)
        self._module: Any = module.requires_grad_(False).eval()
        self.name, small = kind.name, {}
        for name, (rows,) in rows_by_name.items():
            path, _, attribute = name.rpartition(".")
            stored = header.entries[rows.source]
            small[rows.source] = ReplicatedWeight(module.get_submodule(path), attribute, stored, dtype, dtype)
        self.store = WeightStore([], [], small, device)
        for each in module.modules():
            if isinstance(each, kind.block):
                each.register_forward_pre_hook(self._before_block)

    def run(self, request: RunVae, mesh: Mesh) -> list[Tensor | None]:
        """This worker's part of each result."""
        with DirectConv3d() if self._device.type == "cuda" and wastes_memory() else contextlib.nullcontext():
            return self._run(request, mesh)

    def _run(self, request: RunVae, mesh: Mesh) -> list[Tensor | None]:
        function, rank = getattr(self._module, request.entry), mesh.world.rank
        channels, scale = self._module.latent_channels, 1 if request.entry == "decode" else self._module.scale
        for each in request.tensors:
            if request.entry == "decode" and each.shape[1] != channels:
                raise InputError(
                    f"The latent has {each.shape[1]} channels, but this VAE reads {channels}. Use the model's own VAE."
                )
            if min(each.shape[-2:]) < scale:
                raise InputError(
                    f"A picture of {list(each.shape[-2:])} is less than one latent cell. Use a larger one."
                )
        if request.owners is not None:
            return self._own_tiles(function, request, rank)
        (whole,), self._peers = request.tensors, slice(None)
        # A band is whole latent rows, so that it starts on the same row at every scale.
        rows = whole.shape[-2] // scale
        heights = shares(rows, min(rows, mesh.world.size))
        groups = mesh.arranged(Split(ulysses=len(heights)))
        if groups is None:
            mesh.stats.is_comparable = False
            return [None]
        band = take(whole, -2, [height * scale for height in heights], rank)
        with Bands(groups.job, heights) if len(heights) > 1 else contextlib.nullcontext():
            return [torch.cat([function(each.to(self._device)).cpu() for each in band.split(1)])]
