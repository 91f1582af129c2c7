"""Flux.1: dev, schnell, Kontext, and the variants with more input channels (Fill, Canny, Depth)."""

from collections.abc import Sequence

from torch import Tensor

from ...errors import InputError
from ...weights.header import Header
from ...weights.relayout import DiffusersLayout
from . import flux_blocks
from .attention import axial_rope
from .common import Modulation, image_lengths, require_latent, require_text
from .flux_blocks import FluxBase, Times
from .record import Family, ModelInputs, Tokens
from .tokens import Rope, positions_of, unpatchify, with_references


class Flux(FluxBase):
    clamps_image = True

    def forward(
        self,
        latents: Tensor,
        positions: Tensor,
        text: Tensor,
        timestep: Tensor,
        pooled: Tensor,
        guidance: Tensor | None,
    ) -> tuple[Tensor]:
        time = Modulation(self.embed_time(timestep * 1000, text, pooled, guidance))
        places = positions.new_zeros(1, text.shape[1], 3), positions
        image = self.through_blocks(self.context_embedder(text), self.x_embedder(latents), places, Times(time, time))
        return self.finish(image, time)


def build(header: Header) -> Flux:
    (width, channels), folder = header.shape("img_in.weight"), header.settings("folder")
    return flux_blocks.build(
        Flux,
        width,
        (header.count("double_blocks"), header.count("single_blocks")),
        axial_rope(10000, *folder.get("axes_dims_rope", (16, 56, 56))),
        head=folder.get("attention_head_dim", flux_blocks.HEAD),
        in_channels=channels,
        out_channels=header.shape("final_layer.linear.weight")[0],
        joint_attention_dim=header.shape("txt_in.weight")[1],
        pooled_width=header.shape("vector_in.in_layer.weight")[1],
        guidance_embeds="guidance_in.in_layer.weight" in header.entries,
    )


def pack(
    model: Flux,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    y: Tensor | None = None,
    guidance: Tensor | None = None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str = "offset",
    rope: Rope = None,
    places: Tensor | None = None,
) -> ModelInputs:
    """`places` is each token's position, `[tokens, 3]`. Only diffusers' pipelines pass it."""
    for picture in (x, *ref_latents):
        require_latent(picture, 4, model.x_embedder.in_features // 4, "Flux")
    if ref_latents and ref_latents_method == "index_timestep_zero":
        raise InputError("Flux.1 has no reference method index_timestep_zero. Use offset, index or uxo.")
    positions = positions_of(x, ref_latents, ref_latents_method, rope) if places is None else places[None]
    pooled_width = model.config.pooled_projection_dim
    inputs = with_references(x, ref_latents, timestep, ref_latents_method) | {
        "positions": Tokens(positions, "image"),
        "text": Tokens(require_text(context, model.config.joint_attention_dim, "Flux"), "text"),
        "pooled": x.new_zeros(len(x), pooled_width) if y is None else y[:, :pooled_width],
        "guidance": guidance,
    }
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape))


FAMILY = Family(
    name="Flux.1",
    variants="dev, schnell, Kontext, Fill, Canny, Depth",
    reads="Reference images",
    nodes=("SkipLayerGuidanceDiT", "ControlNet", "NAGuidance", "ScaleROPE"),
    files=r"^flux\.?1-",
    markers=("double_blocks.0.img_attn.qkv.weight", "img_in.weight", "txt_in.weight", "vector_in.in_layer.weight"),
    build=build,
    keys=flux_blocks.keys(),
    pack=pack,
    lengths=image_lengths(text=256),
    run_cache={"context_embedder": "text", "pos_embed": "image"},
    diffusers=DiffusersLayout(
        markers=("x_embedder.weight", "time_text_embed.text_embedder.linear_1.weight"),
        fixed={"patch_size": 1},
    ),
    **flux_blocks.family_fields(),
)
