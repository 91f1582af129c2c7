"""A replayed block sends its values and keys before it computes what they do not need, and gives the same result."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comfyui_parallel_dit.dist_backend.accel.early_sends import with_early_sends
from comfyui_parallel_dit.dist_backend.accel.program import Program
from comfyui_parallel_dit.dist_backend.accel.recorder import Recorder
from comfyui_parallel_dit.dist_backend.accel.view_chains import with_direct_views
from comfyui_parallel_dit.dist_backend.sharded_tensor.attention import Exchange
from comfyui_parallel_dit.dist_backend.sharded_tensor.dispatcher import Role, one_step

WIDTH = 64


class Buffered(nn.Linear):
    """As a layer whose weight is brought from another device into a buffer that all the layers share."""

    buffer = torch.empty(4 * WIDTH, WIDTH)

    def forward(self, x):
        return F.linear(x, self.buffer[: self.out_features].copy_(self.weight), self.bias)


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x).mul_(2)


def layer(module, x):
    return one_step(Role.LAYER, nn.Module.__call__, module, x)


def apart(x, layers):
    q, k, v, rest = (layer(each, x) for each in layers[:4])
    return F.rms_norm(q, (WIDTH,)), k * 2, v, rest


def fused(x, layers):
    qkv, rest = layer(layers[4], x).split([3 * WIDTH, WIDTH], -1)
    q, k, v = qkv.unflatten(-1, (3, WIDTH)).unbind(2)
    return F.rms_norm(q, (WIDTH,)), k.mul_(2), v, rest


def fused_by_head(x, layers):
    return [each.flatten(2) for each in layer(layers[4], x).unflatten(-1, (4, 4, -1)).unbind(3)]


def fused_and_then_another(x, layers):
    q, k, _, rest = fused(x, layers)
    return q, k, layer(layers[2], x), rest


def changing_the_input(x, layers):
    q, k, _, rest = fused(x := x.clone(), layers)
    return q, k, layer(layers[2], x.mul_(3)), rest


def with_noise(x, layers):
    return [each + torch.randn_like(each) for each in apart(x, layers)]


@pytest.mark.parametrize(
    ("project", "kind", "sent"),
    [
        (apart, nn.Linear, "vkq"),
        (fused, nn.Linear, "vkq"),
        (fused, Doubling, "vkq"),
        (fused_and_then_another, Buffered, "vkq"),
        (fused_by_head, nn.Linear, ""),
        (changing_the_input, nn.Linear, ""),
        (with_noise, nn.Linear, "vkq"),
    ],
)
@torch.inference_mode()
def test_what_is_sent_early_is_complete_and_the_result_is_the_same(project, kind, sent):
    early, layers = {}, [kind(WIDTH, count * WIDTH) for count in (1, 1, 1, 1, 4)]

    def attend(kernel, q, k, v):
        return early.get("q", q) * early.get("k", k) + early.get("v", v)

    attention = SimpleNamespace(attend=attend, send_early=lambda role, tensor: early.update({role: tensor.clone()}))

    def block(x):
        q, k, v, rest = project(x, layers)
        return one_step(Role.EXCHANGE, Exchange(attention, None, range(3)), q, k, v) + rest

    first, second, recorder = torch.randn(2, 150, WIDTH), torch.randn(2, 150, WIDTH), Recorder(torch.device("cpu"))
    given = recorder.new_slot(first)
    with recorder.recording():
        out = recorder.slot_of(block(first))
    program = Program(with_direct_views(with_early_sends(recorder.graph([out]))))
    torch.manual_seed(0)
    expected = block(second)
    torch.manual_seed(0)
    torch.testing.assert_close(program.run({given: second})[out], expected)
    assert "".join(early) == sent


@torch.inference_mode()
def test_a_fused_layers_other_outputs_are_computed_after_its_values_have_left(monkeypatch):
    events, addmm, layers = [], torch.addmm, [None] * 4 + [nn.Linear(WIDTH, 4 * WIDTH)]
    monkeypatch.setattr(torch, "addmm", lambda *args, out: (events.append(out.shape[1]), addmm(*args, out=out)))
    attention = SimpleNamespace(attend=lambda kernel, q, k, v: q + k, send_early=lambda role, _: events.append(role))
    x, recorder = torch.randn(2, 150, WIDTH), Recorder(torch.device("cpu"))
    given = recorder.new_slot(x)
    with recorder.recording():
        q, k, v, rest = fused(x, layers)
        out = recorder.slot_of(one_step(Role.EXCHANGE, Exchange(attention, None, range(3)), q, k, v) + rest)
    Program(with_early_sends(recorder.graph([out]))).run({given: x})
    assert events == [WIDTH, "v", WIDTH, "k", WIDTH, "q", WIDTH]
