"""Chroma: Flux's blocks, all modulated by one small network."""

import torch
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.models.transformers.transformer_chroma import ChromaApproximator
from torch import Tensor

from ...weights.header import Header
from ...weights.keymap import under
from . import flux_blocks
from .attention import axial_rope
from .common import Modulation, image_lengths, require_latent, require_text
from .flux_blocks import FluxBase, Times
from .record import Family, ModelInputs, Tokens
from .tokens import grid_of, grid_positions, patchify, unpatchify

# How many modulation vectors the network makes, however many blocks there are.
_VECTORS = 344
_NETWORK = "distilled_guidance_layer"
KEYS = {
    **flux_blocks.keys(),
    **under(f"{_NETWORK}.layers.*", f"{_NETWORK}.layers.*", flux_blocks.EMBEDDER),
    f"{_NETWORK}.norms.*.scale": f"{_NETWORK}.norms.*.weight",
}


def _sinusoids(values: Tensor, width: int) -> Tensor:
    return get_timestep_embedding(values * 1000, width, flip_sin_to_cos=True, downscale_freq_shift=0)


class Chroma(FluxBase):
    def forward(
        self, latents: Tensor, positions: Tensor, text: Tensor, timestep: Tensor, guidance: Tensor
    ) -> tuple[Tensor]:
        when = torch.cat([_sinusoids(timestep, 16), _sinusoids(guidance, 16)], dim=1)[:, None].expand(-1, _VECTORS, -1)
        which = _sinusoids(torch.arange(_VECTORS, device=text.device), 32).expand(len(when), -1, -1)
        vectors = self.distilled_guidance_layer(torch.cat([when, which], dim=2).to(text.dtype))

        def some(first: int, count: int) -> Modulation:
            return Modulation(vectors[:, first : first + count].flatten(1)[:, None])

        doubles, singles = len(self.transformer_blocks), len(self.single_transformer_blocks)
        starts = range(3 * singles, 3 * singles + 6 * doubles, 6)
        times = [Times(some(start + 6 * doubles, 6), some(start, 6)) for start in starts]
        times += [Times(some(start, 3), some(start, 3)) for start in range(0, 3 * singles, 3)]
        places = positions.new_zeros(1, text.shape[1], 3), positions
        image = self.through_blocks(self.context_embedder(text), self.x_embedder(latents), places, times)
        return self.finish(image, Modulation(vectors[:, -2:].flip(1).flatten(1)[:, None]))


def build(header: Header) -> Chroma:
    width, channels = header.shape("img_in.weight")
    model = flux_blocks.build(
        Chroma,
        width,
        (header.count("double_blocks"), header.count("single_blocks")),
        axial_rope(10000, 16, 56, 56),
        modulates_blocks=True,
        in_channels=channels,
        joint_attention_dim=header.shape("txt_in.weight")[1],
    )
    model.time_text_embed = model.norm_out.linear = None
    hidden, inputs = header.shape(f"{_NETWORK}.in_proj.weight")
    model.add_module(_NETWORK, ChromaApproximator(inputs, width, hidden, header.count(f"{_NETWORK}.layers")))
    return model


def pack(
    model: Chroma, x: Tensor, timestep: Tensor, context: Tensor | None, guidance: Tensor | None = None
) -> ModelInputs:
    require_latent(x, 4, model.x_embedder.in_features // 4, "Chroma")
    inputs = {
        "latents": Tokens(patchify(x), "image"),
        "positions": Tokens(grid_positions(grid_of(x.shape), x.device, dtype=x.dtype), "image"),
        "text": Tokens(require_text(context, model.config.joint_attention_dim, "Chroma"), "text"),
        "timestep": timestep,
        "guidance": torch.zeros_like(timestep) if guidance is None else guidance,
    }
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape))


FAMILY = Family(
    name="Chroma",
    variants="Chroma1, but not Radiance",
    nodes=("SkipLayerGuidanceDiT", "ControlNet", "NAGuidance"),
    files=r"^chroma(?!.*radiance)",
    markers=(f"{_NETWORK}.in_proj.weight", "img_in.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    lengths=image_lengths(text=256),
    run_cache={"context_embedder": "text", "pos_embed": "image"},
    **flux_blocks.family_fields(),
)
