"""ComfyUI's own `VAE`, with its encoder and decoder sent to the workers. Cropping, tiling and blending stay stock."""

import logging
from collections.abc import Callable, Generator, Sequence
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from torch import Tensor

from ....dist_backend.errors import InputError, OutOfMemoryError, UnsupportedError
from ....dist_backend.planning.config import ParallelConfig
from ....dist_backend.planning.config_json import default_config
from ....dist_backend.pool import ModelSpec
from ....dist_backend.pool.plain_client import PlainClient
from ....dist_backend.protocol.plain_calls import PlainCall
from ....dist_backend.weights.header import short_name
from ...native.host import own_settings
from ...native.plain_data import KINDS, vae_recipe
from ..devices import plan_in_comfyui
from ..memory import ParallelDiTWorkers, Weightless
from ..remote import POOL, RemoteHelper, prepare_workers
from .changes import VaeChanges
from .tiles import in_waves

_CPU = torch.device("cpu")


class _OneAtATime(Weightless):
    """The patcher of a VAE that has nothing in this process for ComfyUI to move."""

    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI then slices a batch into single pictures, which is the least memory and no slower."""
        return 0


class _Remote:
    """Takes the place of the model inside the VAE. The workers build theirs from the file, with ComfyUI's loader."""

    def __init__(
        self, stock: comfy.sd.VAE, spec: ModelSpec, prefixes: Sequence[str], config: ParallelConfig | None
    ) -> None:
        inner, plan = stock.first_stage_model, plan_in_comfyui(config or default_config())
        self._client = PlainClient(POOL, spec, type(inner).__name__, plan, "comfyui vae", KINDS, own_settings())
        self._client.recipe = vae_recipe(stock, prefixes)
        self._remote, self._device = RemoteHelper(self._client.spec, config), stock.device
        self._estimates = {"encode": stock.memory_used_encode, "decode": stock.memory_used_decode}
        self._band_rows = {"encode": max(1, int(stock.spacial_compression_encode())), "decode": 1}
        # Such a model streams through the frames, so that they need not all be on the device.
        self.comfy_has_chunked_io = getattr(inner, "comfy_has_chunked_io", False)
        self.decode_output_shape = getattr(inner, "decode_output_shape", None)
        # By a method's name: what is called in the place of the workers.
        self.overrides: dict[str, Callable[..., Tensor]] = {}
        self.patcher = _OneAtATime(ParallelDiTWorkers(), stock.patcher.load_device, stock.patcher.offload_device)

    def __deepcopy__(self, memo: Any) -> "_Remote":
        return self

    @property
    def workers(self) -> int:
        return len(self._remote.plan().devices)

    def needs(self, half: str, shape: Sequence[int], dtype: torch.dtype) -> float:
        """The estimated bytes that each worker needs when all of them share one picture."""
        return self._estimates[half](shape, dtype) / self.workers

    def encode(self, pixels: Tensor, **options: Any) -> Tensor:
        return self._call("encode", pixels, options)

    def decode(self, latent: Tensor, output_buffer: Tensor | None = None, **options: Any) -> Tensor:
        pixels = self._call("decode", latent, options)
        return pixels if output_buffer is None else output_buffer.copy_(pixels)

    def encode_tiled(self, pixels: Tensor, **sizes: Any) -> Tensor:
        """For a VAE that cuts its own tiles, as is `decode_tiled`."""
        return self._call("encode_tiled", pixels, sizes)

    def decode_tiled(self, latent: Tensor, **sizes: Any) -> Tensor:
        return self._call("decode_tiled", latent, sizes)

    def _call(self, method: str, tensor: Tensor, options: dict[str, Any]) -> Tensor:
        if override := self.overrides.get(method):
            return override(tensor)
        return self._run(method, [tensor], options, whole=False)[0]

    def each_tile(self, method: str, tiles: list[Tensor]) -> Generator[Tensor, None, None]:
        """Yield each tile's result, sending the workers a few tiles at a time. This empties `tiles`."""
        workers = self.workers
        # Fewer tiles than workers are each split into bands.
        if len(tiles) >= workers:
            yield from in_waves(tiles, workers, lambda wave: self._run(method, wave, {}, whole=True))
        while tiles:
            yield from self._run(method, [tiles.pop(0)], {}, whole=False)

    def _run(self, method: str, tensors: list[Tensor], options: dict[str, Any], whole: bool) -> list[Tensor]:
        half = "encode" if "encode" in method else "decode"
        room = max(self._estimates[half](each.shape, each.dtype) for each in tensors)
        settings = {"total_memory": management.get_total_memory(self._device)}
        calls = [PlainCall(method, (each,), options, 1, settings, self._band_rows[half]) for each in tensors]
        self._client.plan = self._remote.plan()
        prepare_workers(self._client.plan)
        try:
            return self._client.help_with(calls, self._device, int(room), whole, results_on=_CPU)
        except OutOfMemoryError as error:
            # The only error on which stock tries again in tiles.
            raise torch.OutOfMemoryError(str(error)) from None


class ParallelVAE(comfy.sd.VAE):
    """It keeps stock's modules, for nodes to read or change. While they are the file's, the workers do their work."""

    def __init__(
        self, stock: comfy.sd.VAE, spec: ModelSpec, prefixes: Sequence[str], config: ParallelConfig | None
    ) -> None:
        self.__dict__.update(vars(stock))
        self._remote, self._changes = _Remote(stock, spec, prefixes, config), VaeChanges(stock)
        self._file_name = short_name(spec.path)
        # By method, what the workers have failed at where stock did not.
        self._failures: dict[str, str] = {}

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
        failure = self._failures.get(method)
        if not change and not failure:
            try:
                return getattr(_OnWorkers, method)(_OnWorkers(self, self._remote), *args, **kwargs)
            except UnsupportedError as error:
                logging.info("Parallel DiT: the VAE's workers met %s", error)
                failure = error.things[0]
        try:
            result = getattr(comfy.sd.VAE, method)(self, *args, **kwargs)
        except RuntimeError:
            self._require_own_latent(method, *args, *kwargs.values())
            raise
        finally:
            if not change:
                self._changes.accept_weights()
        self._failures |= {method: failure} if failure else {}
        reason = f"it has {change}" if change else f"the workers met {failure}"
        logging.warning("Parallel DiT: the VAE in %s runs as stock, on one device: %s.", self._file_name, reason)
        return result

    def _require_own_latent(self, method: str, latent: Tensor, *others: Any) -> None:
        if "decode" in method and latent.shape[1] != self.latent_channels:
            raise InputError(
                f"The latent has {latent.shape[1]} channels, but this VAE reads {self.latent_channels}. "
                "Use the model's own VAE."
            )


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

    def _sharing_tiles(self, method: str, stock: Callable[[], Tensor]) -> Tensor:
        """Stock runs twice: once to show which tiles it asks for, and once to blend the workers' results."""
        if getattr(self, "handles_tiling", False):
            return stock()
        inner, tiles = self.first_stage_model, list[Tensor]()
        results, usual = inner.each_tile(method, tiles), inner.overrides

        def note(tile: Tensor) -> Tensor:
            tiles.append(tile.cpu())
            return tile.new_zeros([1] * tile.ndim)

        try:
            inner.overrides = {method: note}
            stock()
            inner.overrides = {method: lambda tile: next(results)}
            return stock()
        finally:
            inner.overrides = usual
            results.close()
