"""A replayed block gives what its own code would, and one for which that is not sure runs its own code."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from comfyui_parallel_dit.dist_backend.accel.recorded_blocks import RecordedBlocks, Settings
from comfyui_parallel_dit.dist_backend.sharded_tensor.dispatcher import Role, one_step
from comfyui_parallel_dit.dist_backend.sharded_tensor.trace import Trace

HOST = SimpleNamespace(
    private_attributes=(),
    is_foreign=lambda value: getattr(value, "__module__", None) == __name__,
    may_copy_lazily=lambda tensor: True,
    effects=random.getstate,
)
# What has run as Python, by a block's or a layer's `id`. It is no part of any signature.
COUNTS = random.Random()
OUTSIDE = torch.ones(8)


def counted(module):
    vars(COUNTS)[id(module)] = vars(COUNTS).get(id(module), 0) + 1


def count_of(modules):
    return sum(vars(COUNTS).get(id(each), 0) for each in modules)


def run_layer(layer, x):
    counted(layer)
    return layer(x)


class Block(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.own, self.text, self.gain, self.change = nn.Linear(8, 8), nn.Linear(8, 8), 0.5, change

    def forward(self, x, text, options):
        counted(self)
        prompt = one_step(Role.LAYER, run_layer, self.text, text[:, 1:]).mean(1, keepdim=True)
        x += self.gain * one_step(Role.LAYER, run_layer, self.own, nn.functional.layer_norm(x, (8,)) + prompt)
        return self.change(self, x, options)


@torch.inference_mode()
def sample(change=lambda block, x, options: x, between=lambda *state: None, is_recorded=True, **settings):
    """Four steps of three blocks. Returns the results, the blocks, and why the last step's were not replayed."""
    torch.manual_seed(0)
    random.seed(0)
    vars(COUNTS).clear()
    blocks, recorded, results = [Block(change) for _ in range(3)], RecordedBlocks(HOST, torch.device("cpu")), []
    prompt = torch.randn(2, 20, 8)
    usual = {"has_foreign_code": False, "run_cache_bytes": 10**6, "compile": None, "uses_cuda_graphs": False}
    for step in range(4):
        recorded.begin_call(Settings(0, Trace(), lambda value: True, **usual | settings))
        x, text, options = torch.randn(2, 20, 8), prompt.clone(), {"step": step, "sigma": torch.tensor(1 / (1 + step))}
        for options["block"], block in enumerate(blocks):
            x = recorded.run(block, 0, (x, text), {"options": options}) if is_recorded else block(x, text, options)
            between(step, blocks, text)
        results.append(x)
    return torch.stack(results), blocks, list(recorded.refusals)


def check(*arguments, **settings):
    expected = sample(*arguments, is_recorded=False)[0]
    found, blocks, refusals = sample(*arguments, **settings)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return blocks, refusals


def remember(block, x, options):
    block.last = x + getattr(block, "last", 0)
    return block.last


def count_in_options(block, x, options):
    options["seen"] = options.get("seen", 0) + 1
    return x * options["seen"]


def set_data(block, x, options):
    x.data = x * 2
    return x


def fill_unseen(block, x, options):
    out = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():
        out.copy_(x).mul_(2)
    return out


REPLAYED = {
    "nothing": (lambda block, x, options: x, 1),
    "a tensor in the options": (lambda block, x, options: x * options["sigma"], 1),
    "a copy of the options": (lambda block, x, options: x * options.copy().get("block"), 3),
    "the step": (lambda block, x, options: x * options["step"], 4),
    "all the options": (lambda block, x, options: x * {**options}["block"], 12),
    "a new tensor": (lambda block, x, options: x + torch.tensor([1.0] * 8).add_(1), 1),
    "torch's random numbers": (lambda block, x, options: x + torch.randn_like(x), 1),
    "a view that is written to": (
        lambda block, x, options: (x[:, :5].mul_(2), x.transpose(0, 1))[1].transpose(0, 1),
        1,
    ),
}
REFUSED = {
    "reads a tensor's values": lambda block, x, options: x * 2 if options["sigma"] < 0.4 else x,
    "through tolist": lambda block, x, options: x * options["sigma"].tolist(),
    "depends on values": lambda block, x, options: x + x[x > 0].mean(),
    "neither it nor its arguments hold": lambda block, x, options: x + OUTSIDE,
    "keeps state": remember,
    "writes to its options": count_in_options,
    "through __set__": set_data,
    "does not see": fill_unseen,
}


@pytest.mark.parametrize("uses_cuda_graphs", [False, True])
@pytest.mark.parametrize("name", REPLAYED)
def test_a_block_is_recorded_once_for_each_thing_that_it_reads(name, uses_cuda_graphs):
    change, recordings = REPLAYED[name]
    blocks, refusals = check(change, uses_cuda_graphs=uses_cuda_graphs)
    assert (count_of(blocks), refusals) == (recordings, [])


@pytest.mark.parametrize("reason", REFUSED)
def test_a_block_that_no_recording_could_repeat_runs_its_own_code(reason):
    blocks, refusals = check(REFUSED[reason])
    assert count_of(blocks) == 12 and refusals
    assert reason in refusals[0]


def test_foreign_code_that_draws_pythons_random_numbers_runs_its_own_code():
    assert "random numbers" in check(lambda block, x, options: x * random.random(), has_foreign_code=True)[1][0]


@pytest.mark.parametrize("has_foreign_code", [False, True])
def test_a_change_to_a_block_in_mid_call_is_followed(has_foreign_code):
    def between(step, blocks, text):
        blocks[2].gain = 2.0 if step == 2 else 0.5

    check(lambda block, x, options: x, between, has_foreign_code=has_foreign_code)


def test_a_change_to_a_global_of_foreign_code_is_followed():
    def between(step, blocks, text):
        globals()["OUTSIDE"] = torch.full((8,), float(step))

    assert not check(lambda block, x, options: x + OUTSIDE if options["block"] else x, between, has_foreign_code=True)[
        1
    ]


def test_a_layer_of_the_prompt_alone_runs_once_within_the_budget():
    # The first blocks show that the prompt is shared, and are not cached.
    for budget, calls in ((10**6, 1), (1, 4)):
        blocks = check(run_cache_bytes=budget)[0]
        assert (count_of([blocks[2].text]), count_of([blocks[2].own])) == (calls, 4)


def test_a_prompt_that_the_model_changes_in_place_is_not_cached():
    check(lambda block, x, options: x, lambda step, blocks, text: text.add_(step))
    check(lambda block, x, options: x, lambda step, blocks, text: text.add_(step * (count_of([blocks[1].own]) > step)))


def test_compiled_segments_take_the_same_inputs_and_keep_their_views():
    keys = set()

    def compile(key, module):
        keys.add(key)
        return module.forward

    change = REPLAYED["a view that is written to"][0]
    check(change, compile=compile)
    assert keys and all("linear" not in key for key in keys)
