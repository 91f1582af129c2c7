"""Stock's `ImageUpscaleWithModel`, with its tiles computed on the workers. Cutting and blending stay stock."""

import logging
import weakref
import zlib
from collections.abc import Callable
from contextlib import closing
from typing import Any

import nodes as comfy_nodes
import spandrel
import torch
from torch import Tensor, nn

from ....dist_backend.errors import OutOfMemoryError, UnsupportedError
from ....dist_backend.planning.config import ParallelConfig
from ....dist_backend.pool import ModelSpec
from ....dist_backend.protocol.precision import without_tf32
from ....dist_backend.weights.reader import as_bytes
from ..memory import ParallelDiTWorkers, Weightless
from ..model.module_changes import has_hooks_or_patches
from ..remote import POOL, RemoteHelper, prepare_workers
from .tiles import in_waves

_CPU = torch.device("cpu")
# Stock's estimate of a tile's activations, as a multiple of its bytes times the model's scale.
_ACTIVATIONS = 384
_PROBE_SIDE, _PROBE_TOLERANCE = 32, 1e-4
_REMOTES: "weakref.WeakKeyDictionary[nn.Module, RemoteHelper]" = weakref.WeakKeyDictionary()


class _StandIn:
    """What stock's node takes for the model. It has nothing for ComfyUI to move."""

    def __init__(self, scale: int, function: Callable[[Tensor], Tensor]) -> None:
        self.scale, self._function, self.model = scale, function, ParallelDiTWorkers()
        self.patcher = Weightless(self.model, _CPU, _CPU)

    def __call__(self, tile: Tensor) -> Tensor:
        return self._function(tile)

    def to(self, device: torch.device) -> None:
        """Older versions of the node move the model themselves."""


def upscale(model: Any, image: Tensor, config: ParallelConfig | None) -> Tensor:
    try:
        return _on_workers(model, image, config)
    except (UnsupportedError, OutOfMemoryError) as error:
        # Stock tries smaller tiles when it runs out of memory.
        logging.warning("Parallel DiT: the upscale model runs as stock, on one device, because %s", error)
    return _stock(model, image)


def _stock(model: Any, image: Tensor) -> Tensor:
    return comfy_nodes.NODE_CLASS_MAPPINGS["ImageUpscaleWithModel"].execute(model, image)[0]


def _on_workers(model: Any, image: Tensor, config: ParallelConfig | None) -> Tensor:
    """Stock's node runs twice: once at a scale of 0 to show which tiles it asks for, and once to blend the results."""
    _require_unpatched(model)
    tiles = list[Tensor]()

    def note(tile: Tensor) -> Tensor:
        tiles.append(tile.cpu())
        return tile.new_zeros(1, 1, 0, 0)

    _stock(_StandIn(0, note), image)
    if len(tiles) < 2:
        return _stock(model, image)
    if tiles[0].shape[1] != model.input_channels:
        raise UnsupportedError(f"it reads {model.input_channels} channels, and the picture has {tiles[0].shape[1]}.")
    weights = {name: each.cpu() for name, each in model.model.state_dict().items()}
    spec = _spec_of(model, weights)
    remote = RemoteHelper(spec, config)
    if len((plan := remote.plan()).devices) == 1:
        return _stock(model, image)
    room = max(each.nbytes for each in tiles) * max(model.scale, 1) * _ACTIVATIONS

    def run(wave: list[Tensor]) -> list[Tensor]:
        return POOL.upscale(spec, weights, plan, wave, room)

    prepare_workers(plan)
    _require_same_result(model, run)
    _REMOTES[model.model] = remote
    with closing(in_waves(tiles, len(plan.devices), run)) as results:
        return _stock(_StandIn(model.scale, lambda tile: next(results)), image)


def _require_unpatched(model: Any) -> None:
    """The workers are sent only the weights."""
    if type(model) is not spandrel.ImageModelDescriptor:
        raise UnsupportedError("it is not from Load Upscale Model.")
    if has_hooks_or_patches(model.model, getattr(model, "patcher", None)):
        raise UnsupportedError("another node has patched it.")


def _spec_of(model: Any, weights: dict[str, Tensor]) -> ModelSpec:
    """It has no file that we know of, so its values tell it from any other."""
    checksum = 0
    for each in weights.values():
        checksum = zlib.crc32(as_bytes(each.contiguous()).numpy().data, checksum)
    return ModelSpec(f"{model.architecture.name} {model.scale}x {checksum:08x}", "", model.dtype, model.dtype)


def _require_same_result(model: Any, run: Callable[[list[Tensor]], list[Tensor]]) -> None:
    """Some of a model's settings leave no trace in its weights, and a node may change them between prompts."""
    probe = torch.rand(1, model.input_channels, _PROBE_SIDE, _PROBE_SIDE, generator=torch.Generator().manual_seed(0))
    with without_tf32():
        (theirs,), own = run([probe]), model(probe.to(model.device)).cpu()
    if theirs.shape != own.shape or not torch.allclose(theirs, own, 0, _PROBE_TOLERANCE):
        raise UnsupportedError("the model that the workers rebuild from its weights gives another result.")
