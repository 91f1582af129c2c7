"""Patches whose state changes in ways that a copy of it could miss."""

import threading

import numpy as np
import torch

from .common import UNDO, after_each_step, hook_first_block, noise, patch_node, replace_block


def scaled_by(mask):
    return lambda tokens: tokens * torch.as_tensor(mask).flatten()[: tokens.shape[-1]].to(tokens)


@patch_node()
def TestHalvesMask(model, transformer):
    mask = torch.ones(1056)
    hook_first_block(transformer, scaled_by(mask))
    after_each_step(model, lambda: mask.mul_(0.5))


@patch_node()
def TestAddsIntoOwnTensor(model, transformer):
    total = torch.zeros(2**17, device=model.load_device)

    def change(tokens):
        total[: tokens.shape[-1]] += tokens.mean((0, 1))
        return tokens + total[: tokens.shape[-1]]

    hook_first_block(transformer, change)
    after_each_step(model, lambda: total.mul_(2))


@patch_node()
def TestRollsMask(model, transformer):
    """No sum of the values changes, over all, over a half or over every third."""
    mask = (torch.arange(4096) % 12 < 6).float() + 0.5
    replace_block(model, 0, scaled_by(mask))
    after_each_step(model, lambda: mask.copy_(mask.roll(6)))


@patch_node()
def TestKeepsRow(model, transformer):
    row = (table := torch.ones(4, 256))[0]
    replace_block(model, 0, lambda tokens: table.mul_(0.8).sum() * 0 + scaled_by(row)(tokens))


@patch_node()
def TestKeepsArrayRow(model, transformer):
    table = np.ones((400, 256), np.float32)
    row, tensor = table[200], torch.from_numpy(table)
    replace_block(model, 0, lambda tokens: np.multiply(table, 0.8, table).sum() * 0 + scaled_by(row)(tokens))
    replace_block(model, 1, lambda tokens: scaled_by(tensor[200])(tokens))
    after_each_step(model, lambda: row.__setitem__(slice(8), 3))


@patch_node()
def TestSetsData(model, transformer):
    last = torch.zeros(())

    def change(tokens):
        tokens.data = tokens.data * 1.5 + last.to(tokens)
        last.data = tokens * 0.1
        return tokens

    replace_block(model, 0, change)


@patch_node()
def TestUpdatesCacheThenLocks(model, transformer):
    cache, lock = [], threading.Lock()

    def change(tokens):
        if not cache:
            cache.extend([tokens.clone(), 0])
            cache.append(cache[0][:, :, :64])
        cache[0].lerp_(tokens, 0.5)
        cache[1] += 1
        if cache[1] == 3:
            lock.locked()
        cache[2].mul_(1.1)
        return cache[0].clone()

    hook_first_block(transformer, change)


@patch_node()
def TestCollectsCaches(model, transformer):
    """Its wrapper takes each step's tensor out of the model's reach, and reads them all later."""
    latest, taken = [], []
    replace_block(model, 0, lambda tokens: (latest.append(tokens.clone()), tokens)[1])

    def wrapper(apply_model, call):
        output = apply_model(call["input"], call["timestep"], **call["c"])
        taken.append(latest.pop())
        return output + (sum(each.abs().mean() for each in taken) if len(taken) % 3 == 0 else 0)

    model.set_model_unet_function_wrapper(wrapper)


@patch_node()
def TestLoopsOverSet(model, transformer):
    names = {"a" * length + "b" for length in range(6)}

    def change(tokens):
        for name in names:
            tokens = tokens * 0.9 + (tokens.abs() * (len(name) / 20)).mean(1, keepdim=True)
        return tokens + sum((tokens * (len(name) / 9)).mean(1, keepdim=True) for name in {"x", "yy", "zzz", "wwww"})

    hook_first_block(transformer, change)


@patch_node()
def TestDrawsInHook(model, transformer):
    hook_first_block(transformer, lambda tokens: tokens + 0.3 * torch.randn_like(tokens))


def first_weight(transformer):
    return transformer.blocks[0].self_attn.o.weight


@patch_node(how="STRING")
def TestScalesWeight(model, transformer, how):
    held, view, calls = first_weight(transformer), [], []
    if how == "through an earlier view":
        view.append(held.data)

    def set_data():
        first_weight(transformer).data = first_weight(transformer).data * 0.5

    def from_the_second_call(tokens):
        calls.append(None)
        if len(calls) > 1:
            transformer.blocks[1].self_attn.o.weight.data[::2].mul_(0.5)
        return tokens

    ways = {
        "in place": lambda: first_weight(transformer).mul_(0.5),
        "held": lambda: held.data.mul_(0.5),
        "by its data": set_data,
        "through an earlier view": lambda: view[0].mul_(0.5),
    }
    hook_first_block(transformer, from_the_second_call) if how == "in a hook" else after_each_step(model, ways[how])


@patch_node()
def TestChangesEightValues(model, transformer):
    first_weight(transformer).data[3, 17:25] += 2


@patch_node()
def TestChangesTable(model, transformer):
    """In place, on the model's own list."""
    sizes = transformer.rope_embedder.axes_dim
    UNDO.callback(sizes.__setitem__, slice(None), list(sizes))
    sizes[0], sizes[1] = sizes[0] + 20, sizes[1] - 20


@patch_node(tensors="INT")
def TestHoldsMuch(model, transformer, tensors):
    """Among many that are never used, a few change: each in its own way, and only from the second step on."""
    held, steps = [1 + noise(seed, 256) / 10 for seed in range(tensors)], []

    def change(tokens):
        if len(steps) == 1:
            held[0].mul_(1.5)
        for each in held[:4] if len(steps) == 2 else ():
            tokens = scaled_by(each)(tokens) * getattr(each, "gain", 1)
        return tokens

    def between_steps():
        steps.append(None)
        if len(steps) == 2:
            held[1][5] += 20
            held[2].data, held[3].gain = torch.full((256,), 0.7), 1.4

    replace_block(model, 0, change)
    after_each_step(model, between_steps)
