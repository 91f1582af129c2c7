"""How every LTX model turns a video into tokens, with its guides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UnsupportedError
from .attention import UNSEEN
from .common import require_latent
from .record import Tokens
from .tokens import SINGLE, grid_positions, patchify, unpatchify


@dataclass(frozen=True)
class Placing:
    # The frames, rows and columns of pixels in a token.
    cell: Sequence[int]
    # The first latent frame stands for a single frame.
    is_causal: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Placing":
        return cls(settings.get("vae_scale_factors", (8, 32, 32)), settings.get("causal_temporal_positioning", False))

    def bounds(self, video: Tensor) -> Tensor:
        """`[1, 3, tokens, 2]`: where each token starts and ends, in frames and pixels."""
        starts = grid_positions(video.shape[2:], video.device).mT
        bounds = torch.stack([starts, starts + 1], dim=-1) * starts.new_tensor(self.cell)[:, None, None]
        if self.is_causal:
            bounds[:, 0] = (bounds[:, 0] + 1 - self.cell[0]).clamp(min=0)
        return bounds


def text_mask(mask: Tensor | None, text: Tensor) -> Tensor | None:
    if mask is not None and (mask.is_floating_point() or mask.shape != text.shape[:2]):
        raise UnsupportedError("Parallel DiT takes LTX's attention_mask only as one 0 or 1 for each text token.")
    return None if mask is None else (mask[:, None].to(text.dtype) - 1) * torch.finfo(text.dtype).max


def video_tokens(
    model: Any,
    video: Tensor,
    times: Tensor,
    family: str,
    frame_rate: float = 25,
    kept: Tensor | None = None,
    guide_places: Tensor | None = None,
    guide_weights: Tensor | None = None,
) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
    """The model's inputs, and a function that turns its output into a video. `times` and `kept` are on the CPU.

    Only the tokens numbered in `kept` count. The last of them are guides, which lie at `guide_places`. The first
    guides attend to the other tokens, and are attended to by them, in proportion to `guide_weights`.
    """
    require_latent(video, 5, model.config.in_channels, family)
    tokens, places, guides = patchify(video, SINGLE), model.placing.bounds(video), 0
    count = tokens.shape[1]
    if kept is not None and guide_places is not None:
        times, kept = times.expand(-1, count)[:, kept], kept.to(video.device, non_blocking=True)
        tokens, guides = tokens[:, kept], guide_places.shape[2]
        own = places[:, :, kept[: len(kept) - guides]].expand(len(guide_places), -1, -1, -1)
        places = torch.cat([own, guide_places.float()], dim=2)
    is_free = (torch.arange(tokens.shape[1], device=video.device) < tokens.shape[1] - guides)[None]
    inputs: dict[str, Any] = {
        "video": Tokens(tokens, "video"),
        "video_times": Tokens(times, "video"),
        "is_keyframe": Tokens(((places[:, 0, :, 0] == 0) & is_free)[..., None], "video"),
    }
    # Not a division: rope multiplies the last bit of a position by 15,000.
    places[:, 0] *= 1 / frame_rate
    inputs["video_places"] = Tokens(places, "video", dim=2)
    if guide_weights is not None:
        room = tokens.shape[1] - guides, guides - guide_weights.shape[1]
        scores = F.pad(guide_weights.float().clamp(min=0).log().clamp(min=UNSEEN), room)
        terms = torch.stack([is_free.float(), scores], dim=-1)
        inputs["video_bias"] = Tokens(torch.stack([terms, terms.flip(-1)], dim=2), "video")

    def to_video(out: Tensor) -> Tensor:
        whole = out if kept is None else out.new_zeros(len(out), count, out.shape[2]).index_copy_(1, kept, out)
        return unpatchify(whole, video.shape, SINGLE)

    return inputs, to_video
