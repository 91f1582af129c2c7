"""An upscale model, rebuilt by spandrel from the client's weights, and running it on whole tiles."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..protocol.messages import Upscale
from .imports import show_optional_libraries
from .progress import Stop


class UpscaleRunner:
    def __init__(self, weights: Mapping[str, Tensor], device: torch.device, checkpoint: Callable[..., bool]) -> None:
        self._device, self._checkpoint, self._peers = device, checkpoint, slice(None)
        self._model = _rebuilt(weights)
        module = self._model.model
        self.name, self.held_bytes = self._model.architecture.name, 0
        self.size = sum(each.nbytes for each in module.state_dict().values())
        lists = (each for each in module.modules() if isinstance(each, nn.Sequential | nn.ModuleList))
        for block in {each for listed in lists for each in listed if len(list(each.parameters())) > 2}:
            block.register_forward_pre_hook(self._before_block)

    def _before_block(self, *unused: Any) -> None:
        if not self._checkpoint("in the upscale model", self._peers):
            raise Stop

    def place(self) -> int:
        """It is small, so it is on the device either whole or not at all."""
        self._model.model.to(self._device)
        self.held_bytes = self.size
        return self.size

    def release(self, wanted: float) -> None:
        self._model.model.cpu()
        self.held_bytes = 0

    def run(self, request: Upscale, rank: int) -> list[Tensor | None]:
        self._peers = slice(rank, rank + 1)
        tiles = zip(request.tiles, request.owners, strict=True)
        return [self._upscaled(tile.to(self._device)).cpu() if owner == rank else None for tile, owner in tiles]

    def _upscaled(self, tile: Tensor) -> Tensor:
        # A loaded picture reaches the model in this layout in stock too. Convolutions are faster in it.
        return self._model(tile.contiguous(memory_format=torch.channels_last))


def _rebuilt(weights: Mapping[str, Tensor]) -> Any:
    show_optional_libraries()
    try:
        import spandrel

        with contextlib.suppress(ImportError):
            import spandrel_extra_arches

            spandrel_extra_arches.install(ignore_duplicates=True)
        return spandrel.ModelLoader().load_from_state_dict(dict(weights)).eval()
    except Exception as error:
        raise UnsupportedError(f"the workers cannot rebuild it from its weights ({error!r:.200})") from error
