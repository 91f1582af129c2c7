"""Wan 2.1 and 2.2: from text, images and cameras, the Fun variants, and the 5B model."""

from collections.abc import Sequence
from typing import Any, TypeVar

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttention, WanTransformerBlock
from einops import rearrange
from torch import Tensor, nn

from ...errors import InputError
from ...weights.header import Header
from ...weights.keymap import under
from ...weights.relayout import DiffusersLayout
from .attention import Processor, attention, axial_rope, by_head, self_attention
from .common import MLP, TokenEmbedding, keep_table, require_latent, require_text
from .record import AttentionStreams, Family, ModelInputs, Tokens, attention_heads, feed_forward
from .tokens import Rope, grid_of, grid_positions, lengthened, numbered, patchify, token_count, unpatchify

_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
BLOCK = {
    **under("self_attn", "attn1", _ATTENTION),
    **under("cross_attn", "attn2", _ATTENTION | _IMAGE_ATTENTION),
    "norm3": "norm2",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "modulation": "scale_shift_table",
}
_IMAGE_EMBEDDER = {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"}
KEYS = {
    **under("blocks.*", "blocks.*", BLOCK),
    **under("text_embedding", "condition_embedder.text_embedder", MLP),
    **under("time_embedding", "condition_embedder.time_embedder", MLP),
    **under("img_emb.proj", "condition_embedder.image_embedder", _IMAGE_EMBEDDER),
    "img_emb.emb_pos": "image_positions",
    "time_projection.1": "condition_embedder.time_proj",
    "control_adapter.residual_blocks.0": "control_adapter",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}


class SelfAttention(Processor):
    """Self-attention with the rope kernel that ComfyUI uses."""

    def __call__(self, attn: Any, hidden: Tensor, context: None, mask: None, rope: Tensor) -> Tensor:
        def project(part: str, tokens: Sequence[Tensor], rope: Tensor) -> Tensor:
            out = getattr(attn, f"to_{part}")(*tokens)
            if part == "v":
                return by_head(attn, out)
            return kitchen.apply_rope1(by_head(attn, getattr(attn, f"norm_{part}")(out)), rope)

        return attn.to_out[0](self_attention(attn, project, [hidden], rope))


class CrossAttention(Processor):
    """diffusers' processor assumes 512 text tokens and an image. With no image, ComfyUI reads the text twice."""

    def __call__(self, attn: Any, hidden: Tensor, context: tuple[Tensor, Tensor], *unused: None) -> Tensor:
        text, image = context
        q = by_head(attn, attn.norm_q(attn.to_q(hidden)))
        out = attention(q, by_head(attn, attn.norm_k(attn.to_k(text))), by_head(attn, attn.to_v(text)))
        if attn.add_k_proj is not None:
            k, v = attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image)
            out = out + attention(q, by_head(attn, k), by_head(attn, v))
        return attn.to_out[0](out)


class Block(WanTransformerBlock):
    """Replaces diffusers' forward, which casts to fp32 and back round each operation, doubling the memory traffic."""

    def forward(self, hidden_states: Tensor, context: tuple[Tensor, Tensor], time: Tensor, rope: Tensor) -> Tensor:
        hidden, (shift, scale, gate, *after) = hidden_states, (self.scale_shift_table + time).unbind(2)
        out = self.attn1(torch.addcmul(shift, self.norm1(hidden), 1 + scale), None, None, rope)
        hidden = torch.addcmul(hidden, out, gate)
        del out
        hidden = hidden + self.attn2(self.norm2(hidden), context, None, None)
        shift, scale, gate = after
        return torch.addcmul(hidden, self.ffn(torch.addcmul(shift, self.norm3(hidden), 1 + scale)), gate)


class Camera(nn.Module):
    """The camera adapter: turns a camera's rays at every pixel into a vector that is added to each token."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, width, 2, 2)
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, rays: Tensor) -> Tensor:
        frames = self.conv(rearrange(rays, "b c f (h y) (w x) -> (b f) (c y x) h w", y=8, x=8))
        return rearrange(frames + self.conv2(F.relu(self.conv1(frames))), "(b f) c h w -> b (f h w) c", b=len(rays))


class Wan(WanTransformer3DModel):
    def forward(
        self, latents: Tensor, positions: Tensor, timestep: Tensor, text: Tensor, image: Tensor | None, **facts: Any
    ) -> tuple[Tensor]:
        given = 0 if image is None else image.shape[1]
        if image is not None and self.image_positions is not None:
            length = min(image.shape[1], self.image_positions.shape[1])
            image = image[:, :length] + self.image_positions[:, :length]
        time, modulation, text, image = self.condition_embedder(timestep.flatten(), text, image, timestep.shape[1])
        if image is not None and image.shape[1] < given:
            # ComfyUI cuts the image's tokens short, and then makes up their number from the text's.
            image, text = torch.cat([image, text], dim=1).tensor_split([given], dim=1)
        hidden, rope = self.patch_embedding(latents), self.rope(positions[0])
        if "reference" in facts:
            hidden = torch.where(facts["is_reference"], self.ref_conv(facts["reference"]), hidden)
        if "rays" in facts:
            hidden = hidden + self.control_adapter(facts["rays"])[:, facts["numbers"][0]]
        if "sources" in facts:
            rope = rope @ self.source_rope(facts["sources"][0])
        shared = (text, text if image is None else image), modulation.unflatten(2, (6, -1)), rope
        hidden = self.through_blocks(hidden, shared, facts)
        shift, scale = (self.scale_shift_table + time[:, :, None]).unbind(2)
        return (self.proj_out(torch.addcmul(shift, self.norm_out(hidden), 1 + scale)),)

    def through_blocks(self, hidden: Tensor, shared: tuple[Any, ...], facts: dict[str, Any]) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden, *shared)
        return hidden


_Wan = TypeVar("_Wan", bound=Wan)
_Block = TypeVar("_Block", bound=Block)


def new_block(kind: type[_Block], config: Any, reads_image: bool) -> _Block:
    width = config.num_attention_heads * config.attention_head_dim
    image_width = width if reads_image else None
    block = kind(width, config.ffn_dim, config.num_attention_heads, config.qk_norm, True, config.eps, image_width)
    for name in ("norm1", "norm2", "norm3"):
        block.add_module(name, nn.LayerNorm(width, config.eps, elementwise_affine=name == "norm2"))
    for module in block.children():
        if isinstance(module, WanAttention):
            module.set_processor(SelfAttention() if module is block.attn1 else CrossAttention())
    return block


def build_as(kind: type[_Wan], block: type[Block], header: Header) -> _Wan:
    settings = header.settings()
    width, channels = header.shape("patch_embedding.weight")[:2]
    heads = settings.get("num_heads", header.settings("folder").get("num_attention_heads", width // 128))
    reads_image = "img_emb.proj.0.bias" in header.entries
    model = kind(
        num_attention_heads=heads,
        attention_head_dim=width // heads,
        in_channels=channels,
        out_channels=header.shape("head.head.weight")[0] // 4,
        text_dim=header.shape("text_embedding.0.weight")[1],
        freq_dim=header.shape("time_embedding.0.weight")[1],
        ffn_dim=header.shape("blocks.0.ffn.0.weight")[0],
        num_layers=0,
        eps=settings.get("eps", 1e-6),
        image_dim=header.shape("img_emb.proj.0.bias")[0] if reads_image else None,
    )
    model.blocks = nn.ModuleList(new_block(block, model.config, reads_image) for _ in range(header.count("blocks")))
    model.patch_embedding = TokenEmbedding(header, "patch_embedding")
    model.rope = axial_rope(10000, model.rope.t_dim, model.rope.h_dim, model.rope.w_dim)
    model.source_rope = axial_rope(10000, width // heads)
    model.ref_conv = TokenEmbedding(header, "ref_conv") if "ref_conv.weight" in header.entries else None
    camera = header.entries.get("control_adapter.conv.weight")
    model.control_adapter = camera and Camera(*camera.shape[:2])
    keep_table(model, "image_positions", header, "img_emb.emb_pos")
    return model


def pack(
    model: Wan,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    clip_fea: Tensor | None = None,
    rope: Rope = None,
    time_dim_concat: Tensor | None = None,
    reference_latent: Tensor | None = None,
    context_latents: Sequence[Tensor] = (),
    camera_conditions: Tensor | None = None,
) -> ModelInputs:
    """The tokens are those of any reference, of the video with any further frames, and of the `context_latents`."""
    for each in (x, *context_latents):
        require_latent(each, 5, model.config.in_channels, "Wan")
    video = x if time_dim_concat is None else torch.cat([x, time_dim_concat], dim=2)
    reference = None if reference_latent is None or model.ref_conv is None else patchify(reference_latent)
    (frames, *sides), first = grid_of(video.shape), 0 if reference is None else reference.shape[1]
    grids = [(frames + bool(first), *sides), *(grid_of(each.shape) for each in context_latents)]
    places = [grid_positions(grid, x.device, rope=rope, dtype=x.dtype) for grid in grids]
    latents = F.pad(torch.cat([patchify(each) for each in (video, *context_latents)], dim=1), (0, 0, first, 0))
    timestep, numbers = timestep.reshape(len(x), -1), numbered(count := latents.shape[1], "video", x.device)
    if timestep.shape[1] > 1:
        # The 5B model starts from an image by giving each frame its own timestep.
        timestep = timestep.repeat_interleave(-(-count // timestep.shape[1]), dim=1)[:, :count]
    inputs = {
        "latents": Tokens(latents, "video"),
        "positions": Tokens(torch.cat(places, dim=1), "video"),
        "timestep": Tokens(timestep, "video"),
        "text": Tokens(require_text(context, model.config.text_dim, "Wan"), "text"),
        "image": clip_fea if model.config.image_dim else None,
    }
    if reference is not None:
        inputs["reference"] = Tokens(lengthened(reference, count), "video")
        inputs["is_reference"] = Tokens(numbers.tensor[..., None] < first, "video")
    if context_latents:
        sources = [torch.full_like(each[..., :1], number) for number, each in enumerate(places)]
        inputs["sources"] = Tokens(torch.cat(sources, dim=1), "video")
    if camera_conditions is not None and model.control_adapter:
        if list(camera_conditions.shape[2:]) != [frames, *(16 * side for side in sides)]:
            raise InputError("The camera's embedding has another size or length than the video. Give both the same.")
        inputs |= {"rays": camera_conditions, "numbers": numbers}
    return ModelInputs(inputs, ("video",), lambda tokens: unpatchify(tokens[:, first:], x.shape, channels_last=True))


def lengths(model: Wan, width: int, height: int, frames: int) -> dict[str, int]:
    side = 32 if model.config.out_channels == 48 else 16
    return {"video": (frames + 3) // 4 * token_count(width, height, side), "text": 512}


FAMILY = Family(
    name="Wan",
    variants="2.1 and 2.2: text, image and first and last frame to video, 5B, Fun Control, InP and Camera, Bernini",
    reads="Start and end images, CLIP vision, control videos, references, a camera",
    nodes=("SkipLayerGuidanceDiT", "ScaleROPE", "UNetTemporalAttentionMultiply"),
    files=r"^(wan2[._]?[12](?!.*(vace|animate|scail|s2v|dancer))|chrono_edit)",
    markers=("head.modulation", "patch_embedding.weight"),
    build=lambda header: build_as(Wan, Block, header),
    keys=KEYS,
    pack=pack,
    split=("video",),
    stacks={"blocks": (attention_heads("attn1"), attention_heads("attn2"), feed_forward("ffn", "video"))},
    carried={"hidden_states": ("video",)},
    lengths=lengths,
    attention={
        "blocks.*.attn1": AttentionStreams(queries=("video",), keys=("video",)),
        "blocks.*.attn2": AttentionStreams(queries=("video",), keys=("text",)),
    },
    run_cache={
        "rope": "video",
        "control_adapter": "text",
        "condition_embedder.text_embedder.linear_?": "text",
        "blocks.*.attn2.to_[kv]": "text",
        "blocks.*.attn2.add_[kv]_proj": "text",
    },
    comfy_stacks={"double_block": "blocks"},
    keep_fp32=lambda model: ("patch_embedding.*", "vace_patch_embedding.*"),
    diffusers=DiffusersLayout(
        markers=("patch_embedding.weight", "condition_embedder.time_proj.weight"),
        moved={"condition_embedder.image_embedder.pos_embed": "image_positions"},
        fixed={"patch_size": [1, 2, 2]},
        carried=("eps", "text_dim", "freq_dim"),
        dropped=("norm_added_q.weight",),
    ),
)
