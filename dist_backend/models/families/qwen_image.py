"""Qwen-Image, its Edit and Layered variants, and its block-wise ControlNet: Flux's double blocks by other names."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...weights.files import ADDON
from ...weights.header import Header
from ...weights.keymap import under
from . import flux_blocks
from .attention import axial_rope
from .common import Modulation, image_lengths, keep_table, require_latent, require_text
from .flux_blocks import DoubleBlock, FluxBase, Times
from .record import Family, ModelInputs, Tokens
from .tokens import grid_of, grid_positions, lengthened, reference_origins, text_bias, unpatchify, with_references

_BLOCK = {"img_mod.1": "norm1.linear", "txt_mod.1": "norm1_context.linear", "img_mlp": "ff", "txt_mlp": "ff_context"}
# An empty tensor, by which Edit 2511 says that its references have a timestep of zero.
_MARK = "__index_timestep_zero__"
KEYS = {
    **under("transformer_blocks.*", "transformer_blocks.*", _BLOCK),
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_text_embed.addition_t_embedding.weight": "layered_time",
    f"{ADDON}controlnet_blocks.*": "transformer_blocks.*.control",
}


class Control(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.x_rms, self.y_rms = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.input_proj, self.output_proj = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, image: Tensor, hint: Tensor) -> Tensor:
        return self.output_proj(F.gelu(self.input_proj(self.x_rms(image) + self.y_rms(hint))))


class ControlledBlock(DoubleBlock):
    def forward(self, text: Tensor, image: Tensor, *others: Any) -> tuple[Tensor, ...]:
        return self.without_own_layers(*super().forward(text, image, *others[:3]), *others)

    def without_own_layers(self, text: Tensor, image: Tensor, *others: Any) -> tuple[Tensor, ...]:
        hint, gain = others[3:]
        return text, torch.addcmul(image, self.control(image, hint), gain)


class QwenImage(FluxBase):
    def forward(
        self,
        latents: Tensor,
        positions: Tensor,
        text: Tensor,
        text_positions: Tensor,
        timestep: Tensor,
        bias: Tensor | None,
        rows: Tensor | None = None,
        **control: Tensor,
    ) -> tuple[Tensor]:
        time = self.embed_time(timestep * 1000, text, None, None)
        if self.layered_time is not None:
            time = time + self.layered_time[0]
        text, times = self.context_embedder(self.txt_norm(text)), Times(Modulation(time[:, :1]), Modulation(time, rows))
        places = text_positions, positions
        image = self.through_blocks(text, self.x_embedder(latents), places, times, bias, *control.values())
        return self.finish(image, times.text)


def build(header: Header) -> QwenImage:
    (width, channels), text_width = header.shape("img_in.weight"), header.shape("txt_in.weight")[1]
    is_controlled = f"{ADDON}controlnet_blocks.0.y_rms.weight" in header.entries
    model = flux_blocks.build(
        QwenImage,
        width,
        (header.count("transformer_blocks"), 0),
        axial_rope(10000, 16, 56, 56),
        ControlledBlock if is_controlled else DoubleBlock,
        in_channels=channels,
        out_channels=64,
        joint_attention_dim=text_width,
    )
    model.txt_norm = nn.RMSNorm(text_width, eps=1e-6)
    keep_table(model, "layered_time", header, "time_text_embed.addition_t_embedding.weight")
    model.default_method = "index_timestep_zero" if _MARK in header.entries else "index"
    if model.layered_time is not None:
        model.default_method = "negative_index"
    for block in model.transformer_blocks if is_controlled else ():
        block.control = Control(width)
    return model


def pack(
    model: QwenImage,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    attention_mask: Tensor | None = None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str | None = None,
    hint: Tensor | None = None,
    hint_strength: float = 1.0,
) -> ModelInputs:
    """`hint` is the block-wise ControlNet's picture, already embedded."""
    pictures, method = (x, *ref_latents), ref_latents_method or model.default_method
    for picture in pictures:
        require_latent(picture, 5, model.x_embedder.in_features // 4, "Qwen-Image")
    text = require_text(context, model.config.joint_attention_dim, "Qwen-Image")
    grids = [grid_of(picture.shape) for picture in pictures]
    origins = (0, 0, 0), *reference_origins(ref_latents, "offset" if method == "uxo" else method, grids[0])
    # Each picture is centred, and the text runs on along the diagonal. Layers count from 0 whatever their index.
    places = [
        grid_positions(grid, x.device, (index * (grid[0] == 1), top, left), dtype=x.dtype)
        for grid, (index, top, left) in zip(grids, origins, strict=True)
    ]
    for each, grid in zip(places, grids, strict=True):
        each[..., 1] -= grid[1] // 2
        each[..., 2] -= grid[2] // 2
    positions, along = torch.cat(places, dim=1), torch.arange(text.shape[1], device=x.device) + max(grids[0][1:]) // 2
    inputs = with_references(x, ref_latents, timestep, method) | {
        "positions": Tokens(positions, "image"),
        "text": Tokens(text, "text"),
        "text_positions": Tokens(along.float()[None, :, None].expand(-1, -1, 3), "text"),
        "bias": text_bias(attention_mask),
    }
    if hint is not None:
        for name, each in (("hint", hint), ("gain", torch.full_like(hint[..., :1], hint_strength))):
            inputs[name] = Tokens(lengthened(each.to(x.dtype), positions.shape[1]), "image")
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape))


FAMILY = Family(
    name="Qwen-Image",
    variants="Qwen-Image, 2512, Edit, Edit 2509 and 2511, Layered, FireRed",
    reads="Reference images, a text mask, the block-wise ControlNet",
    nodes=("SkipLayerGuidanceDiT", "ControlNet", "QwenImageDiffsynthControlnet"),
    files=r"^(qwen_image(?![_-]?2[._]?1(?!\d))|firered-image-edit)",
    markers=("txt_norm.weight", "transformer_blocks.0.img_mod.1.weight"),
    build=build,
    keys=KEYS,
    # ComfyUI embeds the ControlNet's picture itself.
    unused=(_MARK, f"{ADDON}img_in."),
    pack=pack,
    lengths=image_lengths(text=256),
    run_cache={"context_embedder": "text", "pos_embed": "image"},
    **flux_blocks.family_fields(),
)
