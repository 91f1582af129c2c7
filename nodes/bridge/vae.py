"""ComfyUI's own `VAE`, with its encoder and decoder sent to the workers. Cropping, tiling and blending stay stock."""

import logging
from collections.abc import Callable, Generator, Sequence
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from ...dist_backend.errors import OutOfMemoryError
from ...dist_backend.planning.config import ParallelConfig
from ...dist_backend.pool import ModelSpec
from ...dist_backend.weights.header import short_name
from .memory import Weightless, WorkersMemory
from .remote import RemoteHelper
from .tiles import in_waves
from .vae_changes import VaeChanges


class _OneAtATime(Weightless):
    """The patcher of a VAE that has nothing in this process for ComfyUI to move."""

    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI then slices a batch into single pictures, which is the least memory and no slower."""
        return 0


class _Remote:
    """Takes the place of the model inside the VAE."""

    def __init__(self, stock: comfy.sd.VAE, spec: ModelSpec, config: ParallelConfig | None, has_bands: bool) -> None:
        self._has_bands = has_bands
        self._remote = RemoteHelper(spec, config)
        self._estimates = {"encode": stock.memory_used_encode, "decode": stock.memory_used_decode}
        self.override: Callable[[Tensor], Tensor] | None = None
        self.patcher = _OneAtATime(WorkersMemory(), stock.patcher.load_device, stock.patcher.offload_device)

    def __deepcopy__(self, memo: Any) -> "_Remote":
        return self

    @property
    def workers(self) -> int:
        return len(self._remote.plan().devices)

    def needs(self, entry: str, shape: Sequence[int], dtype: torch.dtype) -> float:
        """The estimated bytes that each worker needs when all of them share one picture."""
        return self._estimates[entry](shape, dtype) / self.workers

    def encode(self, pixels: Tensor) -> Tensor:
        return self.override(pixels) if self.override else self.run("encode", [pixels], whole=False)[0]

    def decode(self, latent: Tensor) -> Tensor:
        return self.override(latent) if self.override else self.run("decode", [latent], whole=False)[0]

    def decode_tiled(self, latent: Tensor, **sizes: Any) -> Tensor:
        """Stock's second try, after running out of memory, for a VAE that cuts its own tiles."""
        return self.decode(latent)

    def each_tile(self, entry: str, tiles: list[Tensor]) -> Generator[Tensor, None, None]:
        """Yield each tile's result, sending the workers a few tiles at a time. This empties `tiles`."""
        workers = self.workers
        # Fewer tiles than workers are each split into bands.
        if len(tiles) >= workers or not self._has_bands:
            yield from in_waves(tiles, workers, lambda wave: self.run(entry, wave, whole=True))
        while tiles:
            yield from self.run(entry, [tiles.pop(0)], whole=False)

    def run(self, entry: str, tensors: list[Tensor], whole: bool) -> list[Tensor]:
        room = max(self.needs(entry, each.shape, each.dtype) for each in tensors) * (self.workers if whole else 1)
        try:
            return self._remote.model.transcode(entry, tensors, whole, int(room))
        except OutOfMemoryError as error:
            # The only error on which stock tries again in tiles.
            raise torch.OutOfMemoryError(str(error)) from None


class ParallelVAE(comfy.sd.VAE):
    """It keeps stock's modules, for nodes to read or change. While they are the file's, the workers do their work."""

    # The methods that run on the workers, and whether those can share a single picture or tile.
    _SHARED: tuple[str, ...] = ("encode", "decode", "encode_tiled", "decode_tiled")
    _HAS_BANDS = True

    def __init__(self, stock: comfy.sd.VAE, spec: ModelSpec, config: ParallelConfig | None) -> None:
        self.__dict__.update(vars(stock))
        self._remote, self._changes = _Remote(stock, spec, config, self._HAS_BANDS), VaeChanges(stock)
        self._file_name = short_name(spec.path)

    def encode(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._run("encode", *args, **kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._run("decode", *args, **kwargs)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._run("encode_tiled", *args, **kwargs)

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._run("decode_tiled", *args, **kwargs)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Tensor:
        change = self._changes.find(self)
        if method in self._SHARED and not change:
            return getattr(_OnWorkers, method)(_OnWorkers(self, self._remote), *args, **kwargs)
        if method in self._SHARED:
            logging.warning(
                "Parallel DiT: the VAE in %s runs as stock, on one device: it has %s.", self._file_name, change
            )
        try:
            return getattr(comfy.sd.VAE, method)(self, *args, **kwargs)
        finally:
            if not change:
                self._changes.accept_weights()


class _OnWorkers(comfy.sd.VAE):
    """For one call, the VAE with the workers in the place of its model."""

    def __init__(self, vae: comfy.sd.VAE, inner: _Remote) -> None:
        self.__dict__.update(vars(vae))
        self.first_stage_model, self.patcher, self.size = inner, inner.patcher, 0
        self.memory_used_encode = lambda shape, dtype: inner.needs("encode", shape, dtype)
        self.memory_used_decode = lambda shape, dtype: inner.needs("decode", shape, dtype)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._sharing_tiles("encode", lambda: comfy.sd.VAE.encode_tiled(self, *args, **kwargs))

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._sharing_tiles("decode", lambda: comfy.sd.VAE.decode_tiled(self, *args, **kwargs))

    def _sharing_tiles(self, entry: str, stock: Callable[[], Tensor]) -> Tensor:
        """Stock runs twice: once to show which tiles it asks for, and once to blend the workers' results."""
        inner, tiles = self.first_stage_model, list[Tensor]()
        results = inner.each_tile(entry, tiles)

        def note(tile: Tensor) -> Tensor:
            tiles.append(tile.cpu())
            return tile.new_zeros([1] * tile.ndim)

        try:
            inner.override = note
            stock()
            inner.override = lambda tile: next(results)
            return stock()
        finally:
            inner.override = None
            results.close()
