"""Wan 2.2 Animate: a pose video is added to the tokens, and every fifth block reads the face in each frame."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_wan_animate import (
    MotionConv2d,
    WanAnimateFaceBlockCrossAttention,
    WanAnimateFaceEncoder,
    WanAnimateMotionEncoder,
)
from torch import Tensor, nn

from ...errors import InputError
from ...weights.header import Header
from ...weights.keymap import Target, under, under_each
from . import wan
from .attention import UNSEEN, attention, by_head
from .common import TokenEmbedding
from .record import AttentionStreams, ModelInputs, Tokens, attention_heads
from .tokens import grid_of, lengthened, patchify

_EVERY = 5
_FACE_SIDE = 512
_FACES_AT_ONCE = 8
_CONVS = "motion_encoder.enc.net_app.convs"
_PLAIN = {"0.weight": "weight", "1": "act_fn"}
_BLURRED = {"0.kernel": "blur_kernel", "1.weight": "weight", "2": "act_fn"}
_RESIDUAL = {
    **under("conv1", "conv1", _PLAIN),
    **under("conv2", "conv2", _BLURRED),
    **under("skip", "conv_skip", _BLURRED),
}
_FACE: dict[str, Target] = {
    "linear1_q": "to_q",
    "linear1_kv": ("to_k", "to_v"),
    "linear2": "to_out",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
KEYS = {
    **wan.KEYS,
    **under(f"{_CONVS}.0", "motion_encoder.conv_in", _PLAIN),
    **under_each({f"{_CONVS}.{at + 1}": f"motion_encoder.res_blocks.{at}" for at in range(7)}, _RESIDUAL),
    **{f"face_encoder.{name}.conv": f"face_encoder.{name}" for name in ("conv1_local", "conv2", "conv3")},
    f"{_CONVS}.8": "motion_encoder.conv_out",
    "motion_encoder.enc.fc": "motion_encoder.motion_network",
    "motion_encoder.dec.direction.weight": "motion_encoder.motion_synthesis_weight",
}


class Leaky(nn.Module):
    """A leaky ReLU with a bias of the shape that the files have, which is not diffusers'."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(1, channels, 1, 1))

    def forward(self, x: Tensor, channel_dim: int) -> Tensor:
        return F.leaky_relu(x + self.bias, 0.2) * 2**0.5


class MotionEncoder(WanAnimateMotionEncoder):
    def forward(self, faces: Tensor) -> Tensor:
        """From `[batch, 3, frames, 512, 512]` to `[batch, frames, 512]`."""
        encode, frames = super().forward, faces.transpose(1, 2).flatten(0, 1)
        return torch.cat([encode(each) for each in frames.split(_FACES_AT_ONCE)]).unflatten(0, (len(faces), -1))


class FaceAttention:
    """A mask picks each token's own frame. diffusers' processor regroups the tokens by frame, and so needs them all."""

    def __call__(self, attn: Any, hidden: Tensor, motion: Tensor, mask: Tensor) -> Tensor:
        q, motion = attn.norm_q(by_head(attn, attn.to_q(attn.pre_norm_q(hidden)))), attn.pre_norm_kv(motion)
        k, v = attn.norm_k(by_head(attn, attn.to_k(motion))), by_head(attn, attn.to_v(motion))
        return attn.to_out(attention(q, k, v, mask))


class Block(wan.Block):
    def forward(self, hidden_states: Tensor, motion: Tensor | None, mask: Tensor | None, *shared: Any) -> Tensor:  # type: ignore[override]
        return self.without_own_layers(super().forward(hidden_states, *shared), motion, mask)

    def without_own_layers(self, hidden: Tensor, motion: Tensor | None, mask: Tensor | None, *shared: Any) -> Tensor:
        return hidden if self.face is None or motion is None else hidden + self.face(hidden, motion, mask)


class Animate(wan.Wan):
    def through_blocks(self, hidden: Tensor, shared: tuple[Any, ...], facts: dict[str, Any]) -> Tensor:
        motion = mask = None
        if "pose" in facts:
            hidden = hidden + self.pose_patch_embedding(facts["pose"]) * facts["has_pose"]
        if "faces" in facts:
            # The first frame is the reference's, and has no face. Nor have any beyond the face video's end.
            motion = self.face_encoder(self.motion_encoder(facts["faces"]))
            motion = F.pad(motion, (0, 0, 0, 0, 1, facts["frames"]))[:, : facts["frames"]]
            frames = torch.arange(motion.shape[1], device=hidden.device).repeat_interleave(motion.shape[2])
            motion, mask = motion.flatten(1, 2), ((facts["frame"] != frames) * UNSEEN).to(hidden.dtype)[:, None]
        for block in self.blocks:
            hidden = block(hidden, motion, mask, *shared)
        return hidden


def more_keys(header: Header) -> dict[str, Target]:
    stack = "face_adapter.fuser_blocks"
    return under_each({f"{stack}.{at}": f"blocks.{_EVERY * at}.face" for at in range(header.count(stack))}, _FACE)


def build(header: Header) -> Animate:
    model, width = wan.build_as(Animate, Block, header), header.shape("patch_embedding.weight")[0]
    model.pose_patch_embedding = TokenEmbedding(header, "pose_patch_embedding")
    model.motion_encoder, model.face_encoder = MotionEncoder(), WanAnimateFaceEncoder(512, width)
    for conv in [each for each in model.motion_encoder.modules() if isinstance(each, MotionConv2d)]:
        conv.act_fn = conv.act_fn and Leaky(len(conv.weight))
        if conv.blur:
            conv.register_buffer("blur_kernel", conv.blur_kernel, persistent=True)
    heads = model.config.num_attention_heads
    for number, block in enumerate(model.blocks):
        block.face = None
        if number % _EVERY == 0:
            block.face = WanAnimateFaceBlockCrossAttention(width, heads, width // heads, processor=FaceAttention())
    return model


def pack(
    model: Animate,
    x: Tensor,
    pose_latents: Tensor | None = None,
    face_pixel_values: Tensor | None = None,
    **others: Any,
) -> ModelInputs:
    packed, (frames, rows, columns) = wan.pack(model, x, **others), grid_of(x.shape)
    count, inputs = frames * rows * columns, packed.inputs
    # The first frame is the reference's, and has no pose.
    if pose_latents is not None and frames > 1:
        pose = patchify(pose_latents[:, :, : frames - 1])
        for name, tokens in (("pose", pose), ("has_pose", torch.ones_like(pose[..., :1]))):
            inputs[name] = Tokens(lengthened(F.pad(tokens, (0, 0, rows * columns, 0)), count), "video")
    if face_pixel_values is not None:
        if face_pixel_values.shape[-2:] != (_FACE_SIDE, _FACE_SIDE):
            raise InputError(f"Wan Animate reads faces of {_FACE_SIDE} pixels a side. Use WanAnimateToVideo.")
        frame = torch.arange(count, device=x.device)[None, :, None] // (rows * columns)
        inputs |= {"faces": face_pixel_values, "frames": frames, "frame": Tokens(frame, "video")}
    return packed


FAMILY = replace(
    wan.FAMILY,
    name="Wan Animate",
    variants="2.2 Animate, but not Animate 2",
    reads="A pose video, a face video, a reference, a background with a mask",
    files=r"^wan2[._]?2.*animate",
    markers=(*wan.FAMILY.markers, "face_adapter.fuser_blocks.0.k_norm.weight"),
    build=build,
    keys=KEYS,
    more_keys=more_keys,
    pack=pack,
    stacks={"blocks": (*wan.FAMILY.stacks["blocks"], attention_heads("face", rowwise="face.to_out"))},
    attention={**wan.FAMILY.attention, "blocks.*.face": AttentionStreams(("video",), ("motion",))},
    run_cache={**wan.FAMILY.run_cache, "motion_encoder": "text"},
    diffusers=None,
)
