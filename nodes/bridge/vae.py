"""ComfyUI's own `VAE`, with its encoder and decoder sent to the workers. Cropping, tiling and blending stay stock."""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import comfy.sd
import torch
from torch import Tensor

from ...dist_backend.config import ParallelConfig
from ...dist_backend.config_data import default_config
from ...dist_backend.errors import InputError, OutOfMemoryError
from ...dist_backend.plan import make_plan
from ...dist_backend.pool import ModelSpec
from ...dist_backend.weights.files import read_part
from ...dist_backend.weights.header import short_name
from .memory import Weightless
from .remote import POOL, RemoteModel, refusal

# ComfyUI's classes for the decoders that the workers have too.
_DECODERS = (
    "comfy.ldm.wan.vae.Decoder3d",
    "comfy.ldm.wan.vae2_2.Decoder3d",
    "comfy.ldm.modules.diffusionmodules.model.Decoder",
)
# Tiles in one request, for each worker: enough to even out their sizes.
_TILES_AT_ONCE = 4


def parallel_vae(
    stock: comfy.sd.VAE, path: str, prefixes: Sequence[str], config: ParallelConfig | None
) -> comfy.sd.VAE:
    """`stock`, which was read from `path`, on the workers. One that they cannot run is returned as it is."""
    inner = stock.first_stage_model
    if inner is None:
        # A checkpoint with no VAE. Stock reports that when it is used.
        return stock
    decoder = type(getattr(inner, "decoder", None))
    if f"{decoder.__module__}.{decoder.__name__}" in _DECODERS and getattr(inner, "bn", None) is None:
        for prefix in prefixes:
            try:
                header = read_part(path, prefix)
            except InputError:
                # Stock has read it, so it is a pickle.
                break
            if set(inner.state_dict()) <= set(header.entries):
                return ParallelVAE(
                    stock, ModelSpec(path, header.stamp, stock.vae_dtype, stock.vae_dtype, vae=prefix), config
                )
    logging.warning(
        "Parallel DiT: the VAE in %s runs as stock, on one device. It can split only Wan's and the Flux.1 and SD one, "
        "from safetensors files in their original layout.",
        short_name(path),
    )
    return stock


class _OneAtATime(Weightless):
    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI then slices a batch into single pictures, which is the least memory and no slower."""
        return 0


class _Remote(torch.nn.Module):
    """Takes the place of the model inside the VAE."""

    def __init__(self, stock: comfy.sd.VAE, spec: ModelSpec, config: ParallelConfig | None) -> None:
        super().__init__()
        self._remote = RemoteModel(spec, make_plan(config or default_config()), {})
        self._default = None if config else self._remote.plan
        self._estimates = {"encode": stock.memory_used_encode, "decode": stock.memory_used_decode}
        self.instead: Callable[[Tensor], Tensor] | None = None
        weakref.finalize(self, self._remote.close).atexit = False

    @property
    def workers(self) -> int:
        if self._default:
            # With no config of its own, it must not make the model's workers start again on other devices.
            self._remote.plan = POOL.running_plan() or self._default
        return len(self._remote.plan.devices)

    def needs(self, entry: str, shape: Sequence[int], dtype: torch.dtype) -> float:
        """Bytes on each worker, when they share one picture."""
        return self._estimates[entry](shape, dtype) / self.workers

    def encode(self, pixels: Tensor) -> Tensor:
        return self.instead(pixels) if self.instead else self.run("encode", [pixels], whole=False)[0]

    def decode(self, latent: Tensor) -> Tensor:
        return self.instead(latent) if self.instead else self.run("decode", [latent], whole=False)[0]

    def run(self, entry: str, tensors: list[Tensor], whole: bool) -> list[Tensor]:
        room = max(self.needs(entry, each.shape, each.dtype) for each in tensors) * (self.workers if whole else 1)
        try:
            return self._remote.transcode(entry, tensors, whole, int(room))
        except OutOfMemoryError as error:
            # The only error on which stock tries again in tiles.
            raise torch.OutOfMemoryError(str(error)) from None


class ParallelVAE(comfy.sd.VAE):
    def __init__(self, stock: comfy.sd.VAE, spec: ModelSpec, config: ParallelConfig | None) -> None:
        self.__dict__.update(vars(stock))
        self.first_stage_model = inner = _Remote(stock, spec, config)
        self.patcher = _OneAtATime(inner, stock.patcher.load_device, stock.patcher.offload_device)
        self.size = 0
        self.memory_used_encode = lambda shape, dtype: inner.needs("encode", shape, dtype)
        self.memory_used_decode = lambda shape, dtype: inner.needs("decode", shape, dtype)

    def get_sd(self) -> NoReturn:
        raise refusal(["saving the VAE's weights"])

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._sharing_tiles("encode", lambda: comfy.sd.VAE.encode_tiled(self, *args, **kwargs))

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._sharing_tiles("decode", lambda: comfy.sd.VAE.decode_tiled(self, *args, **kwargs))

    def _sharing_tiles(self, entry: str, stock: Callable[[], Tensor]) -> Tensor:
        """Stock runs twice: once to show which tiles it asks for, and once to blend the workers' results."""
        inner, tiles, results = self.first_stage_model, deque[Tensor](), deque[Tensor]()

        def note(tile: Tensor) -> Tensor:
            tiles.append(tile.cpu())
            return tile.new_zeros([1] * tile.ndim)

        def serve(tile: Tensor) -> Tensor:
            if not results:
                # Fewer tiles than workers are each split into bands.
                whole = len(tiles) >= inner.workers
                count = min(len(tiles), _TILES_AT_ONCE * inner.workers) if whole else 1
                results.extend(inner.run(entry, [tiles.popleft() for _ in range(count)], whole))
            return results.popleft()

        try:
            inner.instead = note
            stock()
            inner.instead = serve
            return stock()
        finally:
            inner.instead = None
