"""MiniMax H3's VAE, which always decodes a clip at a time in its own tiles. The workers share those out."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from ....dist_backend.planning.config import ParallelConfig
from ....dist_backend.pool import ModelSpec
from .parallel_vae import ParallelVAE


class MiniMaxVAE(ParallelVAE):
    def __init__(
        self, stock: comfy.sd.VAE, spec: ModelSpec, prefixes: Sequence[str], config: ParallelConfig | None
    ) -> None:
        super().__init__(stock, spec, prefixes, config)
        remote, inner = self._remote, stock.first_stage_model

        def tiled_decode(clip: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            own, results = copy.copy(inner), remote.each_tile("_decode_pixels", list(_tiles(inner, clip)))

            def decode_pixels(tiles: Tensor) -> Tensor:
                # Later versions of ComfyUI put several tiles in one batch.
                return torch.cat([next(results) for _ in range(len(tiles) // len(clip))]).to(tiles.device)

            own._decode_pixels = decode_pixels
            return own.tiled_decode(clip, *args, **kwargs)

        def decode(latent: Tensor) -> Tensor:
            own = copy.copy(inner)
            own.tiled_decode = tiled_decode
            return own.decode(latent)

        remote.overrides = {"decode": decode}

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.decode(samples)


def _tiles(inner: Any, clip: Tensor) -> Iterator[Tensor]:
    def spans(side: int) -> list[slice]:
        starts, lengths, _ = inner.split_tiles(side * inner.vae_ratio)
        pairs = zip(starts, lengths, strict=True)
        return [slice(start // inner.vae_ratio, (start + length) // inner.vae_ratio) for start, length in pairs]

    return (clip[..., rows, columns] for rows, columns in itertools.product(*map(spans, clip.shape[-2:])))
