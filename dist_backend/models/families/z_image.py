"""Z-Image, with its Fun ControlNet. The image and the text each have refiners of their own before the joint layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers import ZImageTransformer2DModel
from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock
from torch import Tensor, nn

from ...weights.files import ADDON
from ...weights.header import Header
from ...weights.keymap import KeyMap, Target, under, under_each
from ...weights.relayout import DiffusersLayout
from .attention import UNSEEN, Processor, axial_rope, by_head, key_bias, self_attention
from .common import finite, image_lengths, require_latent, require_text
from .record import AttentionStreams, Family, ModelInputs, ParallelLayers, Tokens, attention_heads
from .tokens import Rope, grid_of, grid_positions, lengthened, patchify, unpatchify

# Each stream is filled up to a multiple of this with a learned token.
_MULTIPLE = 32
# ComfyUI spaces a ControlNet's layers over this many.
_LAYERS = 30
# In the order they run, with the streams that they work on.
_STACKS = {"noise_refiner": ("image",), "context_refiner": ("text",), "layers": ("text", "image")}
_ATTENTION: KeyMap = {"qkv": ("to_q", "to_k", "to_v"), "out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}
_BLOCK = under("attention", "attention", _ATTENTION)
KEYS = {
    **under_each({f"{stack}.*": f"{stack}.*" for stack in _STACKS}, _BLOCK),
    **under(f"{ADDON}control_noise_refiner.*", "noise_refiner.*.control", _BLOCK),
    f"{ADDON}control_all_x_embedder.2-1": "hint_embedder",
    "x_embedder": "all_x_embedder.2-1",
    "final_layer": "all_final_layer.2-1",
}


class NormedAttention(Processor):
    """Self-attention with the fused norm and rope kernel that ComfyUI uses."""

    def __call__(
        self, attn: Any, hidden: Tensor, encoder_hidden_states: None, attention_mask: Tensor | None, rope: Tensor
    ) -> Tensor:
        def project(part: str, tokens: Sequence[Tensor], rope: Tensor) -> Tensor:
            heads = by_head(attn, getattr(attn, f"to_{part}")(*tokens))
            if part == "v":
                return heads
            return kitchen.rms_rope1(heads, rope, getattr(attn, f"norm_{part}").weight, torch.finfo(torch.float32).eps)

        return attn.to_out[0](self_attention(attn, project, [hidden], rope, attention_mask))


class Hint(NamedTuple):
    """For a ControlNet: the image as it entered this stack, the strength at each token, and what hides the padding."""

    start: Tensor
    gain: Tensor
    bias: Tensor | None


class Layer(ZImageTransformerBlock):
    """Replaces diffusers' forward, which has no guard against an fp16 overflow."""

    def transform(self, hidden: Tensor, time: Tensor, rope: Tensor, bias: Tensor | None = None) -> Tensor:
        scale = gate = ff_scale = ff_gate = hidden.new_ones(())
        if self.modulation:
            scale, gate, ff_scale, ff_gate = self.adaLN_modulation(time)[:, None].chunk(4, dim=2)
            scale, gate, ff_scale, ff_gate = 1 + scale, gate.tanh(), 1 + ff_scale, ff_gate.tanh()
        out = self.attention(self.attention_norm1(hidden) * scale, None, bias, rope=rope)
        hidden = torch.addcmul(hidden, self.attention_norm2(finite(out)), gate)
        layers, out = self.feed_forward, self.ffn_norm1(hidden) * ff_scale
        out = layers.w2(finite(F.silu(layers.w1(out)).mul_(layers.w3(out))))
        return torch.addcmul(hidden, self.ffn_norm2(finite(out)), ff_gate)

    def forward(
        self, text: Tensor, image: Tensor, state: Tensor | None, time: Tensor, rope: Tensor, hint: Hint | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`state` is the ControlNet's."""
        length = text.shape[1]
        if self.streams == ("text",):
            text = self.transform(text, time, rope[:, :length])
        elif self.streams == ("image",):
            image = self.transform(image, time, rope[:, length:])
        else:
            hidden = self.transform(torch.cat([text, image], dim=1), time, rope)
            text, image = hidden[:, :length], hidden[:, length:]
        if self.control is not None and hint is not None and state is not None:
            if self.control.before_proj is not None:
                state = self.control.before_proj(state) + hint.start
            state = self.control.transform(state, time, rope[:, length:], hint.bias)
            if self.control.after_proj is not None:
                image = torch.addcmul(image, self.control.after_proj(state), hint.gain)
        return text, image, state


class ZImage(ZImageTransformer2DModel):
    def forward(self, latents: Tensor, text: Tensor, timestep: Tensor, **facts: Any) -> tuple[Tensor]:
        time = self.t_embedder((1 - timestep) * 1000)
        text, image = self.cap_embedder(text), self.all_x_embedder["2-1"](latents)
        if self.x_pad_token is not None:
            text = torch.where(facts["text_is_real"], text, self.cap_pad_token)
            image = torch.where(facts["image_is_real"], image, self.x_pad_token)
        rope = self.rope(torch.cat([facts["text_positions"], facts["image_positions"]], dim=1)[0])
        state = self.hint_embedder(facts["hint"]).expand_as(image) if "hint" in facts else None
        for stack in _STACKS:
            hint = None if state is None else Hint(image, facts["gain"], facts["bias"])
            for block in self.get_submodule(stack):
                text, image, state = block(text, image, state, time, rope, hint)
        return (self.all_final_layer["2-1"](image, time),)


def _parents(header: Header) -> range:
    """The numbers of the model's layers after which a layer of the ControlNet runs."""
    count = header.count(f"{ADDON}control_layers")
    return range(0, count * round(_LAYERS / count), round(_LAYERS / count)) if count else range(0)


def more_keys(header: Header) -> dict[str, Target]:
    layers = {f"{ADDON}control_layers.{at}": f"layers.{parent}.control" for at, parent in enumerate(_parents(header))}
    return under_each(layers, _BLOCK)


def build(header: Header) -> ZImage:
    width, text_width = header.shape("cap_embedder.1.weight")
    head = header.shape("layers.0.attention.q_norm.weight")[0]
    heads, axes = width // head, [head // 4, head * 3 // 8, head * 3 // 8]
    model = ZImage(dim=width, n_layers=0, n_refiner_layers=0, n_heads=heads, cap_feat_dim=text_width, axes_dims=axes)
    model.rope, hidden = axial_rope(256, *axes), header.shape("layers.0.feed_forward.w1.weight")[0]
    time_width, waves = header.shape("t_embedder.mlp.0.weight")
    model.t_embedder.mlp[0], model.t_embedder.mlp[2] = nn.Linear(waves, time_width), nn.Linear(time_width, 256)
    if "cap_pad_token" not in header.entries:
        model.x_pad_token = model.cap_pad_token = None

    def layer(streams: tuple[str, ...], name: str = "") -> Layer:
        block = Layer(0, width, heads, heads, 1e-5, True, modulation=streams != ("text",))
        block.feed_forward, block.streams, block.control = type(block.feed_forward)(width, hidden), streams, None
        block.attention.set_processor(NormedAttention())
        for side in ("before_proj", "after_proj"):
            setattr(block, side, nn.Linear(width, width) if f"{name}.{side}.weight" in header.entries else None)
        return block

    for stack, streams in _STACKS.items():
        model.add_module(stack, nn.ModuleList(layer(streams) for _ in range(header.count(stack))))
    if parents := _parents(header):
        model.hint_embedder = nn.Linear(header.shape(f"{ADDON}control_all_x_embedder.2-1.weight")[1], width)
        for at, block in enumerate(model.noise_refiner):
            block.control = layer(("image",), f"{ADDON}control_noise_refiner.{at}")
        for at, parent in enumerate(parents):
            model.layers[parent].control = layer(("image",), f"{ADDON}control_layers.{at}")
    return model


def pack(
    model: ZImage,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    rope: Rope = None,
    hint: Tensor | None = None,
    hint_strength: float = 1.0,
) -> ModelInputs:
    """`hint` is the ControlNet's latent."""
    require_latent(x, 4, 16, "Z-Image")
    text, latents = require_text(context, model.config.cap_feat_dim, "Z-Image"), patchify(x, channels_last=True)
    multiple = 1 if model.x_pad_token is None else _MULTIPLE
    words, cells = (each.shape[1] + -each.shape[1] % multiple for each in (text, latents))
    positions = grid_positions(grid_of(x.shape), x.device, (words + 1, 0, 0), {**(rope or {}), "shift_t": 0})
    is_real = lengthened(torch.ones_like(positions[..., :1]), cells)
    inputs = {
        "latents": Tokens(lengthened(latents, cells), "image"),
        "image_positions": Tokens(lengthened(positions, cells), "image"),
        "image_is_real": Tokens(is_real.bool(), "image"),
        "text": Tokens(lengthened(text, words), "text"),
        "text_positions": Tokens(grid_positions((words, 1, 1), x.device, (1, 0, 0)), "text"),
        "text_is_real": Tokens(torch.arange(words, device=x.device)[None, :, None] < text.shape[1], "text"),
        "timestep": timestep,
    }
    if hint is not None:
        inputs["hint"] = Tokens(lengthened(patchify(hint.to(x.dtype), channels_last=True), cells), "image")
        inputs["gain"] = Tokens((is_real * hint_strength).to(x.dtype), "image")
        inputs["bias"] = Tokens(key_bias((1 - is_real[..., 0]) * UNSEEN), "image") if cells > latents.shape[1] else None
    return ModelInputs(inputs, ("image",), lambda tokens: -unpatchify(tokens, x.shape, channels_last=True))


def _parallel_layers(prefix: str, streams: tuple[str, ...]) -> tuple[ParallelLayers, ...]:
    w1, w2, w3 = (f"{prefix}feed_forward.{name}" for name in ("w1", "w2", "w3"))
    return attention_heads(f"{prefix}attention"), ParallelLayers((w1, w3), (w2,), streams)


_CONTROL_LAYERS = _parallel_layers("control.", ("image",))
FAMILY = Family(
    name="Z-Image",
    variants="Base and Turbo",
    reads="The Fun ControlNet",
    nodes=("ScaleROPE", "QwenImageDiffsynthControlnet", "ZImageFunControlnet"),
    files=r"^z_image",
    markers=("cap_embedder.1.weight", "noise_refiner.0.attention.k_norm.weight"),
    build=build,
    keys=KEYS,
    more_keys=more_keys,
    pack=pack,
    split=("text", "image"),
    stacks={stack: (*_parallel_layers("", streams), *_CONTROL_LAYERS) for stack, streams in _STACKS.items()},
    carried={"text": ("text",), "image": ("image",), "state": ("image",)},
    lengths=image_lengths(text=128),
    attention={
        **{f"{stack}.*.attention": AttentionStreams(streams, streams) for stack, streams in _STACKS.items()},
        **{f"{stack}.*.control.attention": AttentionStreams(("image",), ("image",)) for stack in _STACKS},
    },
    least_kitchen="0.2.19",
    run_cache={"rope": "image", "cap_embedder.1": "text"},
    diffusers=DiffusersLayout(
        markers=("all_x_embedder.2-1.weight", "noise_refiner.0.attention.norm_k.weight"),
        fixed={"rope_theta": 256, "t_scale": 1000, "norm_eps": 1e-5, "axes_dims": [32, 48, 48]},
    ),
)
