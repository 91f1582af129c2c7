"""Flux.2 dev and Klein: Flux's blocks with no biases, gated feed-forwards, and one modulation for each stack."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux2 import Flux2Modulation, Flux2SwiGLU
from torch import Tensor, nn

from ...weights.header import Header
from . import flux_blocks
from .attention import axial_rope
from .common import GateFirst, Modulation, image_lengths, require_latent, require_text
from .flux_blocks import FluxBase, Times
from .record import Family, ModelInputs, Tokens
from .tokens import SINGLE, Rope, positions_of, unpatchify, with_references

_MODULATIONS = {"double_stream_modulation_txt": 2, "double_stream_modulation_img": 2, "single_stream_modulation": 1}


class Flux2(FluxBase):
    clamps_image = True

    def forward(
        self,
        latents: Tensor,
        positions: Tensor,
        text: Tensor,
        text_positions: Tensor,
        timestep: Tensor,
        guidance: Tensor | None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor]:
        time = self.embed_time(timestep * 1000, text, None, guidance)
        for_text, for_image, for_both = (self.get_submodule(name)(time) for name in _MODULATIONS)
        times = [Times(Modulation(for_text), Modulation(for_image, rows))] * len(self.transformer_blocks)
        times += [Times(Modulation(for_both), Modulation(for_both, rows))] * len(self.single_transformer_blocks)
        text, image = self.context_embedder(text), self.x_embedder(latents)
        return self.finish(self.through_blocks(text, image, (text_positions, positions), times), Modulation(time))


def build(header: Header) -> Flux2:
    width, channels = header.shape("img_in.weight")
    model = flux_blocks.build(
        Flux2,
        width,
        (header.count("double_blocks"), header.count("single_blocks")),
        axial_rope(2000, 32, 32, 32, 32),
        modulates_blocks=True,
        in_channels=channels,
        out_channels=128,
        joint_attention_dim=header.shape("txt_in.weight")[1],
        guidance_embeds="guidance_in.in_layer.weight" in header.entries,
    )
    for name, sets in _MODULATIONS.items():
        model.add_module(name, Flux2Modulation(width, sets))
    for block in model.transformer_blocks:
        for layers in (block.ff.net, block.ff_context.net):
            layers[0], layers[2] = GateFirst(nn.Linear(width, 6 * width)), nn.Linear(3 * width, width)
    for block in model.single_transformer_blocks:
        block.proj_mlp, block.act_mlp = nn.Linear(width, 6 * width), Flux2SwiGLU()
        block.proj_out = nn.Linear(4 * width, width)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_parameter("bias", None)
    return model


def pack(
    model: Flux2,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    guidance: Tensor | None = None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str = "index",
    rope: Rope = None,
) -> ModelInputs:
    for picture in (x, *ref_latents):
        require_latent(picture, 4, model.x_embedder.in_features, "Flux.2")
    text = require_text(context, model.config.joint_attention_dim, "Flux.2")
    # The fourth axis is the text's alone.
    positions = F.pad(positions_of(x, ref_latents, ref_latents_method, rope, SINGLE, step=10), (0, 1))
    text_positions = F.pad(torch.arange(text.shape[1], device=x.device).float()[None, :, None], (3, 0))
    inputs = with_references(x, ref_latents, timestep, ref_latents_method, SINGLE) | {
        "positions": Tokens(positions, "image"),
        "text": Tokens(text, "text"),
        "text_positions": Tokens(text_positions, "text"),
        "guidance": guidance,
    }
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape, SINGLE))


FAMILY = Family(
    name="Flux.2",
    variants="dev, Klein 4B and 9B",
    reads="Reference images",
    nodes=("SkipLayerGuidanceDiT", "ControlNet", "NAGuidance", "ScaleROPE"),
    files=r"^flux-?2[-_]",
    markers=("double_stream_modulation_img.lin.weight", "img_in.weight"),
    build=build,
    keys=flux_blocks.keys() | {f"{name}.lin": f"{name}.linear" for name in _MODULATIONS},
    pack=pack,
    lengths=image_lengths(text=512),
    run_cache={"context_embedder": "text", "pos_embed": "image"},
    **flux_blocks.family_fields(gated=True),
)
