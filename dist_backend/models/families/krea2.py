"""Krea 2: one stream of blocks with grouped keys, behind a network that fuses the text encoder's layers."""

from collections.abc import Sequence
from typing import Any

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers import Krea2Transformer2DModel
from diffusers.models.transformers.transformer_krea2 import Krea2Attention, Krea2TransformerBlock
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...weights.header import Header
from ...weights.keymap import under, under_each
from .attention import Processor, axial_rope, self_attention
from .common import MLP, Modulation, image_lengths, modulate, require_latent, require_text
from .record import AttentionStreams, Family, ModelInputs, ParallelLayers, Tokens
from .tokens import numbered, positions_of, unpatchify, with_references

_HEAD = 128
_STREAMS = ("text", "image")
_PROJECTIONS = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_gate")
_BLOCK = {
    **under("attn", "attn", {"wq": "to_q", "wk": "to_k", "wv": "to_v", "wo": "to_out.0", "gate": "to_gate"}),
    **{f"attn.qknorm.{part}norm.scale": f"attn.norm_{part}.weight" for part in "qk"},
    "prenorm.scale": "norm1.weight",
    "postnorm.scale": "norm2.weight",
    "mlp": "ff",
    "mod.lin": "scale_shift_table",
}
_FUSION = under_each({name: name for name in ("layerwise_blocks.*", "refiner_blocks.*")}, _BLOCK)
KEYS = {
    **under("blocks.*", "transformer_blocks.*", _BLOCK),
    **under("txtfusion", "text_fusion", _FUSION),
    **under("txtmlp", "txt_in", {"0.scale": "norm.weight", "1": "linear_1", "3": "linear_2"}),
    **under("tmlp", "time_embed", MLP),
    **under("last", "final_layer", {"norm.scale": "norm.weight", "modulation.lin": "scale_shift_table"}),
    "tproj.1": "time_mod_proj",
    "first": "img_in",
}


class GatedAttention(Processor):
    """Grouped-query attention with a gate. Keys and values are not repeated: each serves a group of queries."""

    def __call__(self, attn: Any, hidden: Tensor, attention_mask: None = None, rope: Tensor | None = None) -> Tensor:
        def project(part: str, tokens: Sequence[Tensor], rope: Tensor | None) -> Tensor:
            heads = getattr(attn, f"to_{part}")(*tokens).unflatten(2, (-1, attn.head_dim))
            if part == "v":
                return heads
            heads = getattr(attn, f"norm_{part}")(heads)
            return heads if rope is None else kitchen.apply_rope1(heads, rope)

        return attn.to_out[0](self_attention(attn, project, [hidden], rope) * attn.to_gate(hidden).sigmoid())


class Block(Krea2TransformerBlock):
    """Lets tokens have different timesteps, which diffusers' block does not."""

    def forward(self, hidden: Tensor, time: Modulation, rope: Tensor) -> Tensor:
        scale, shift, gate, *after = Modulation(time.values + self.scale_shift_table, time.rows).parts(6)
        hidden = torch.addcmul(hidden, self.attn(modulate(self.norm1(hidden), shift, scale), None, rope), gate.spread())
        scale, shift, gate = after
        return torch.addcmul(hidden, self.ff(modulate(self.norm2(hidden), shift, scale)), gate.spread())


class Krea2(Krea2Transformer2DModel):
    def forward(
        self,
        latents: Tensor,
        positions: Tensor,
        prompt: Tensor,
        numbers: Tensor,
        timestep: Tensor,
        rows: Tensor | None = None,
    ) -> tuple[Tensor]:
        time = self.time_embed(timestep.flatten(), latents.dtype).view(*timestep.shape, -1)
        text = self.txt_in(self.text_fusion(prompt)[:, numbers[0]])
        length, hidden = text.shape[1], torch.cat([text, self.img_in(latents)], dim=1)
        rows = None if rows is None else F.pad(rows, (length, 0))
        modulation = Modulation(self.time_mod_proj(F.gelu(time, approximate="tanh")), rows)
        rope = self.rope(F.pad(positions[0], (0, 0, length, 0)))
        for block in self.transformer_blocks:
            hidden = block(hidden, modulation, rope)
        return (self.final_layer(hidden[:, length:], time[:, :1]),)


def build(header: Header) -> Krea2:
    width, channels = header.shape("first.weight")
    fusion = "txtfusion.layerwise_blocks.0"
    text_hidden, text_width = header.shape(f"{fusion}.mlp.up.weight")
    text_heads = text_width // header.shape(f"{fusion}.attn.qknorm.qnorm.scale")[0]
    heads = width // _HEAD, header.shape("blocks.0.attn.wk.weight")[0] // _HEAD
    model = Krea2(
        in_channels=channels,
        num_layers=0,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        text_hidden_dim=text_width,
        num_text_layers=header.shape("txtfusion.projector.weight")[1],
        text_num_attention_heads=text_heads,
        text_num_key_value_heads=text_heads,
        text_intermediate_size=text_hidden,
    )
    model.rope, hidden = axial_rope(1000, 32, 48, 48), header.shape("blocks.0.mlp.up.weight")[0]
    model.transformer_blocks = nn.ModuleList(Block(width, hidden, *heads, 1e-5) for _ in range(header.count("blocks")))
    for block in model.transformer_blocks:
        block.scale_shift_table = nn.Parameter(torch.empty(6 * width))
    for module in model.modules():
        if isinstance(module, Krea2Attention):
            module.set_processor(GatedAttention())
            module.heads = module.num_kv_heads
    return model


def pack(
    model: Krea2,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str | None = None,
) -> ModelInputs:
    """As in ComfyUI, references count only once a method has been chosen for them."""
    config, references = model.config, ref_latents if ref_latents_method else ()
    for picture in (x, *references):
        require_latent(picture, max(4, picture.ndim), config.in_channels // 4, "Krea 2")
        if picture.shape[2:-2].numel() > 1:
            raise UnsupportedError(
                f"Krea 2 makes pictures, and this latent has {picture.shape[2]} frames. Use one frame."
            )
    prompt = require_text(context, config.num_text_layers * config.text_hidden_dim, "Krea 2")
    inputs = with_references(x, references, timestep, ref_latents_method or "") | {
        "positions": Tokens(positions_of(x, references, "index", None), "image"),
        "prompt": prompt.unflatten(2, (config.num_text_layers, -1)),
        "numbers": numbered(prompt.shape[1], "text", x.device),
    }
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape))


FAMILY = Family(
    name="Krea 2",
    variants="Base and Turbo",
    reads="Reference images",
    nodes=("NAGuidance",),
    files=r"^krea2",
    markers=("txtfusion.projector.weight",),
    build=build,
    keys=KEYS,
    pack=pack,
    split=_STREAMS,
    stacks={
        "transformer_blocks": (
            ParallelLayers(_PROJECTIONS, ("attn.to_out.0",), attention="attn"),
            ParallelLayers(("ff.gate", "ff.up"), ("ff.down",), _STREAMS),
        )
    },
    carried={"hidden": _STREAMS},
    lengths=image_lengths(text=256),
    attention={
        "transformer_blocks.*.attn": AttentionStreams(_STREAMS, _STREAMS),
        "text_fusion.*.*.attn": AttentionStreams(("prompt",), ("prompt",)),
    },
    run_cache={"rope": "image"},
    keep_fp32=lambda model: ("*norm*.weight",),
)
