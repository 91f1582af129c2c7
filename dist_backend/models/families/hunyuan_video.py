"""HunyuanVideo 1 and 1.5: Flux's blocks, behind a refiner of the text."""

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import TimestepEmbedding
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoTokenRefiner
from diffusers.models.transformers.transformer_hunyuan_video15 import (
    HunyuanVideo15ByT5TextProjection,
    HunyuanVideo15ImageProjection,
)
from torch import Tensor

from ...errors import UnsupportedError
from ...weights.header import Header
from ...weights.keymap import Target, under
from . import flux_blocks
from .attention import JointAttention, axial_rope
from .common import Modulation, TokenEmbedding, keep_table, require_latent, require_pooled, require_text
from .flux_blocks import HEAD, FluxBase, Times
from .record import AttentionStreams, Family, ModelInputs, Tokens
from .tokens import grid_of, grid_positions, numbered, patchify, text_bias, token_count, unpatchify


def _tencents_names(side: str, added: str, feed_forward: str) -> dict[str, Target]:
    """Tencent's names for one side of a double block. ComfyUI reads these as well as its own."""
    same = {"mod.linear": "mod.lin", "attn_qkv": "attn.qkv", "attn_proj": "attn.proj", "mlp.fc1": "mlp.0"}
    return {
        **{f"{side}_{name}": flux_blocks.DOUBLE_BLOCK[f"{side}_{own}"] for name, own in same.items()},
        **{f"{side}_attn_{part}_norm": f"attn.norm_{added}{part}" for part in "qk"},
        f"{side}_mlp.fc2": f"{feed_forward}.net.2",
    }


_EMBEDDER = flux_blocks.EMBEDDER | {"mlp.0": "linear_1", "mlp.2": "linear_2"}
_DOUBLE_BLOCK = (
    flux_blocks.DOUBLE_BLOCK | _tencents_names("img", "", "ff") | _tencents_names("txt", "added_", "ff_context")
)
_SINGLE_BLOCK = flux_blocks.SINGLE_BLOCK | {
    "modulation.linear": "norm.linear",
    "q_norm": "attn.norm_q",
    "k_norm": "attn.norm_k",
}
_REFINER_BLOCK: dict[str, Target] = {
    **{f"self_attn{joint}qkv": ("attn.to_q", "attn.to_k", "attn.to_v") for joint in "._"},
    **{f"self_attn{joint}proj": "attn.to_out.0" for joint in "._"},
    **under("mlp", "ff.net", {"0": "0.proj", "fc1": "0.proj", "fc2": "2"}),
    "adaLN_modulation.1": "norm_out.linear",
}
_REFINER = {
    "input_embedder": "proj_in",
    **under("t_embedder", "time_text_embed.timestep_embedder", _EMBEDDER),
    **under("c_embedder", "time_text_embed.text_embedder", _EMBEDDER),
    **under("individual_token_refiner.blocks.*", "token_refiner.refiner_blocks.*", _REFINER_BLOCK),
}
KEYS = {
    **flux_blocks.keys(_DOUBLE_BLOCK, _SINGLE_BLOCK, _EMBEDDER),
    **under("txt_in", "context_embedder", _REFINER),
    **under("time_r_in", "time_r_in", _EMBEDDER),
    **under("byt5_in", "byt5_in", {"layernorm": "norm", "fc1": "linear_1", "fc2": "linear_2", "fc3": "linear_3"}),
    **under("vision_in.proj", "vision_in", {"0": "norm_in", "1": "linear_1", "3": "linear_2", "4": "norm_out"}),
    "img_in.proj": "x_embedder",
    "cond_type_embedding.weight": "kinds",
}


class HunyuanVideo(FluxBase):
    def read(self, prompt: Tensor, timestep: Tensor, bias: Tensor | None, **extras: Tensor | None) -> Tensor:
        """The whole text stream: any picture, then any glyphs, then the refined prompt."""
        refiner = self.context_embedder
        time = refiner.time_text_embed(timestep, prompt.float().mean(dim=1).to(prompt.dtype))
        text = refiner.proj_in(prompt)
        for block in refiner.token_refiner.refiner_blocks:
            text = block(text, time, None if bias is None else bias[:, -text.shape[1] :])
        if self.kinds is None:
            return text
        parts = [text + self.kinds[0]]
        for kind, (name, tokens) in enumerate(extras.items(), 1):
            if tokens is not None:
                parts.insert(0, self.get_submodule(name)(tokens) + self.kinds[kind])
        return torch.cat(parts, dim=1)

    def forward(
        self,
        latents: Tensor,
        positions: Tensor,
        numbers: Tensor,
        prompt: Tensor,
        timestep: Tensor,
        next_sigma: Tensor | None,
        pooled: Tensor | None,
        guidance: Tensor | None,
        bias: Tensor | None,
        rows: Tensor | None = None,
        joint_rows: Tensor | None = None,
        text_rows: Tensor | None = None,
        **extras: Tensor | None,
    ) -> tuple[Tensor]:
        time = self.embed_time(timestep, prompt, pooled, guidance)
        if next_sigma is not None:
            change = self.embed(self.time_r_in, next_sigma * 1000, prompt)
            if self.vision_in is None:
                # Before version 1.5, the two times' embeddings are averaged and not added.
                change = (change - self.embed(self.time_text_embed.timestep_embedder, timestep[:, :1], prompt)) / 2
            # A guiding frame's time stays as it is.
            time = time + F.pad(change, (0, 0, 0, time.shape[1] - 1))
        text = self.read(prompt, timestep[:, 0], bias, **extras)[:, numbers[0]]
        times = [Times(Modulation(time), Modulation(time, rows))] * len(self.transformer_blocks)
        singles = len(self.single_transformer_blocks)
        times += [Times(Modulation(time, text_rows), Modulation(time, joint_rows))] * singles
        places = positions.new_zeros(1, text.shape[1], 3), positions
        bias = None if bias is None else bias[:, numbers[0]]
        image = self.through_blocks(text, self.x_embedder(latents), places, times, bias)
        return self.finish(image, Modulation(time, rows))


def build(header: Header) -> HunyuanVideo:
    def has(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in header.entries)

    width, text_width = header.shape("txt_in.input_embedder.weight")
    model = flux_blocks.build(
        HunyuanVideo,
        width,
        (header.count("double_blocks"), header.count("single_blocks")),
        axial_rope(256, 16, 56, 56),
        out_channels=header.shape("final_layer.linear.weight")[0],
        joint_attention_dim=text_width,
        guidance_embeds=has("guidance_in."),
        pooled_width=768 if has("vector_in.") else None,
    )
    model.x_embedder = TokenEmbedding(header, "img_in.proj")
    model.context_embedder = HunyuanVideoTokenRefiner(text_width, width // HEAD, HEAD, num_layers=2)
    for block in model.context_embedder.token_refiner.refiner_blocks:
        block.attn.set_processor(JointAttention())
    model.time_r_in = TimestepEmbedding(256, width) if has("time_r_in.") else None
    model.byt5_in = HunyuanVideo15ByT5TextProjection(1472, 2048, width) if has("byt5_in.") else None
    model.vision_in = HunyuanVideo15ImageProjection(1152, width) if has("vision_in.") else None
    keep_table(model, "kinds", header, "cond_type_embedding.weight")
    if (model.byt5_in or model.vision_in) and model.kinds is None:
        raise ValueError("it reads glyphs or a picture, and has no cond_type_embedding")
    return model


def pack(
    model: HunyuanVideo,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    y: Tensor | None = None,
    guidance: Tensor | None = None,
    attention_mask: Tensor | None = None,
    txt_byt5: Tensor | None = None,
    clip_fea: Tensor | None = None,
    guiding_frame_index: Tensor | None = None,
    ref_latent: Tensor | None = None,
    next_sigma: Tensor | None = None,
) -> ModelInputs:
    name, cell = "HunyuanVideo", model.x_embedder.weight.shape[2:]
    require_latent(x, 5, model.x_embedder.channels, name)
    prompt, grid = require_text(context, model.config.joint_attention_dim, name), grid_of(x.shape, cell)
    latents, positions = patchify(x, cell), grid_positions(grid, x.device, dtype=x.dtype)
    if ref_latent is not None:
        if guiding_frame_index is not None:
            raise UnsupportedError(f"{name} takes a reference latent or a guiding frame, but not both. Remove one.")
        beside = grid_positions(grid_of(ref_latent.shape, cell), x.device, (-1, 0, grid[2]), {"scale_t": 0}, x.dtype)
        latents, positions = torch.cat([latents, patchify(ref_latent, cell)], 1), torch.cat([positions, beside], 1)
    extras = {"byt5_in": txt_byt5 if model.byt5_in else None, "vision_in": clip_fea if model.vision_in else None}
    before = sum(each.shape[1] for each in extras.values() if each is not None)
    numbers, bias = numbered(before + prompt.shape[1], "text", x.device), text_bias(attention_mask, before)
    inputs = extras | {
        "latents": Tokens(latents, "image"),
        "positions": Tokens(positions, "image"),
        "numbers": numbers,
        "prompt": prompt,
        "timestep": timestep[:, None],
        "next_sigma": None if model.time_r_in is None or next_sigma is None else next_sigma.view(1, 1),
        "pooled": None if model.time_text_embed.text_embedder is None else require_pooled(y, 768, name),
        "guidance": guidance,
        "bias": bias and bias.tensor,
    }
    if guiding_frame_index is not None:
        inputs["timestep"] = F.pad(timestep[:, None], (0, 1)) + F.pad(guiding_frame_index[:, None], (1, 0))
        # ComfyUI's single blocks count the first frame's tokens from the start of the text.
        image, frame = torch.arange(latents.shape[1], device=x.device)[None], grid[1] * grid[2]
        inputs["rows"] = Tokens((image < frame).long(), "image")
        inputs["joint_rows"] = Tokens((image + numbers.tensor.shape[1] < frame).long(), "image")
        inputs["text_rows"] = Tokens((numbers.tensor < frame).long(), "text")
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape, cell))


FAMILY = Family(
    name="HunyuanVideo",
    variants="1 and 1.5: text and image to video, super-resolution, Capybara",
    reads="A start image, a reference, glyphs, CLIP vision, a text mask",
    nodes=("SkipLayerGuidanceDiT", "NAGuidance"),
    files=r"^(hunyuan_?video|capybara)",
    markers=("txt_in.individual_token_refiner.blocks.0.norm1.weight", "img_in.proj.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    lengths=lambda model, width, height, frames: {
        "image": (frames + 3) // 4 * token_count(width, height, 16),
        "text": 256,
    },
    run_cache={"pos_embed": "image"},
    **flux_blocks.family_fields(
        sites={"context_embedder.token_refiner.refiner_blocks.*.attn": AttentionStreams(("prompt",), ("prompt",))}
    ),
)
