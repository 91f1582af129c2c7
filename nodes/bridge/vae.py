"""ComfyUI's own `VAE`, with its encoder and decoder sent to the workers. Cropping, tiling and blending stay stock."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from ...dist_backend.errors import OutOfMemoryError
from ...dist_backend.planning.config import ParallelConfig
from ...dist_backend.pool import ModelSpec
from ...dist_backend.weights.files import read_part
from ..native.mapped_file import MappedFile
from .memory import Weightless
from .remote import RemoteHelper
from .tiles import in_waves


class _OneAtATime(Weightless):
    """The patcher of a VAE that has nothing in this process for ComfyUI to move."""

    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI then slices a batch into single pictures, which is the least memory and no slower."""
        return 0


class _Remote(torch.nn.Module):
    """Takes the place of the model inside the VAE."""

    def __init__(self, stock: comfy.sd.VAE, spec: ModelSpec, config: ParallelConfig | None, has_bands: bool) -> None:
        super().__init__()
        self._has_bands = has_bands
        self._remote = RemoteHelper(spec, config)
        self._estimates = {"encode": stock.memory_used_encode, "decode": stock.memory_used_decode}
        self.override: Callable[[Tensor], Tensor] | None = None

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
    def __init__(
        self, stock: comfy.sd.VAE, spec: ModelSpec, config: ParallelConfig | None, has_bands: bool = True
    ) -> None:
        """With `has_bands`, the workers can share a single picture or tile."""
        self.__dict__.update(vars(stock))
        self.first_stage_model = inner = _Remote(stock, spec, config, has_bands)
        self.patcher = _OneAtATime(inner, stock.patcher.load_device, stock.patcher.offload_device)
        self.size, self._spec = 0, spec
        self.memory_used_encode = lambda shape, dtype: inner.needs("encode", shape, dtype)
        self.memory_used_decode = lambda shape, dtype: inner.needs("decode", shape, dtype)

    def get_sd(self) -> dict[str, Tensor]:
        """The weights are on the workers, so stock loads them from the file again."""
        header = read_part(self._spec.path, self._spec.vae or "")
        tensors = MappedFile.of(self._spec.path, self._spec.stamp, needs_writes=False).tensors(header)
        return comfy.sd.VAE(sd=tensors, metadata=dict(header.metadata)).get_sd()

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
