"""A patch that is put together from a description. `support/drawn_patches.py` has the grammar."""

import functools
import json
import threading
import types
from unittest import mock

import einops
import numpy as np
import torch

from .common import UNDO, forget_verdicts, noise, patch_node, replace_block

WIDTH = 256
held_globally = None


def in_closure(model, transformer):
    state = None

    def store(value):
        nonlocal state
        state = value

    return lambda: state, store


def in_global(model, transformer):
    def store(value):
        global held_globally
        held_globally = value

    return lambda: held_globally, store


def on(owner):
    UNDO.enter_context(mock.patch.object(owner, "drawn_state", None, create=True))
    return lambda: owner.drawn_state, functools.partial(setattr, owner, "drawn_state")


def in_library(model, transformer):
    UNDO.enter_context(mock.patch.object(einops, "drawn_state", None, create=True))
    return lambda: einops.drawn_state, lambda value: setattr(einops, "drawn_state", value)


def by_id(model, transformer):
    table, block = {}, transformer.blocks[1]
    return lambda: table.get(id(block)), lambda value: table.update({id(block): value})


def in_slots(model, transformer):
    class Slotted:
        __slots__ = ("state",)

    holder = Slotted()
    return lambda: holder.state, functools.partial(setattr, holder, "state")


def in_defaults(model, transformer):
    def load(state=None):
        return state

    return load, lambda value: setattr(load, "__defaults__", (value,))


PLACES = {
    "closure": in_closure,
    "global": in_global,
    "module": lambda model, transformer: on(transformer.blocks[0]),
    "class": lambda model, transformer: on(type("Holder", (), {})),
    "object": lambda model, transformer: on(types.SimpleNamespace()),
    "function": lambda model, transformer: on(lambda: None),
    "library": in_library,
    "id": by_id,
    "slots": in_slots,
    "defaults": in_defaults,
}


def values(rows):
    return 1 + noise(rows, rows, WIDTH) / 4


def array_and_tensor(rows, tokens, device):
    return (array := values(rows).numpy().copy()), torch.from_numpy(array)


def tensor_and_array(rows, tokens, device):
    return (tensor := values(rows)), tensor.numpy()


def twice(value):
    return value, value


# Each gives two names for one table of `WIDTH` columns. Those that use `tokens` are made inside the model.
MATERIALS = {
    "tensor": lambda rows, tokens, device: twice(values(rows)),
    "on the device": lambda rows, tokens, device: twice(values(rows).to(device)),
    "parameter": lambda rows, tokens, device: twice(torch.nn.Parameter(values(rows), requires_grad=False)),
    "array": lambda rows, tokens, device: twice(values(rows).numpy().copy()),
    "array and tensor": array_and_tensor,
    "tensor and array": tensor_and_array,
    "tokens": lambda rows, tokens, device: twice(1 + tokens[0].tanh() / 4),
    "from tokens": lambda rows, tokens, device: twice(values(rows).to(device) + tokens.mean().tanh() / 4),
}
VIEWS = {
    "itself": lambda table: table,
    "whole": lambda table: table[...],
    "row": lambda table: table[1:2],
    "every other": lambda table: table[1::2],
    "turned twice": lambda table: table.T[:, 1:].T,
}


def library_of(table):
    return np if isinstance(table, np.ndarray) else torch


def scale(table):
    table *= 0.8


def roll(table):
    table[...] = library_of(table).roll(table, 3, 1)


def one_value(table):
    table[:, 7] += 5


def into_out(table):
    library_of(table).multiply(table, 1.2, out=table)


def through_data(table):
    (table.data if torch.is_tensor(table) else table).__imul__(0.7)


def set_data(table):
    """It parts the tensor from its views."""
    if torch.is_tensor(table):
        table.data = table.data * 1.3


WRITES = {each.__name__: each for each in (scale, roll, one_value, into_out, through_data, set_data)}


def patch_forward(model, transformer, change):
    block = transformer.blocks[0]

    def forward(*args, **kwargs):
        return change(type(block).forward(block, *args, **kwargs))

    model.add_object_patch("diffusion_model.blocks.0.forward", forward)


def patch_class(model, transformer, change):
    # Not the block of `patch_forward`, on which ComfyUI leaves the class's method bound for good.
    block = transformer.blocks[1]
    stock = type(block).forward

    def forward(self, *args, **kwargs):
        return change(stock(self, *args, **kwargs)) if self is block else stock(self, *args, **kwargs)

    UNDO.enter_context(mock.patch.object(type(block), "forward", forward))


def hook(model, transformer, change):
    UNDO.enter_context(transformer.blocks[0].ffn.register_forward_hook(lambda module, args, out: change(out)))


def pre_hook(model, transformer, change):
    UNDO.enter_context(transformer.blocks[1].register_forward_pre_hook(lambda module, args: change(args[0])))


def global_hook(model, transformer, change):
    def on_any(module, args, out):
        return change(out) if module is transformer.blocks[0] else None

    UNDO.enter_context(torch.nn.modules.module.register_module_forward_hook(on_any))


SITES = {each.__name__: each for each in (patch_forward, patch_class, hook, pre_hook, global_hook)}
SITES["replace_block"] = lambda model, transformer, change: replace_block(model, 0, change)


@patch_node(description="STRING", trusts="BOOLEAN")
def TestDrawnPatch(model, transformer, description, trusts):
    UNDO.close()
    forget_verdicts(trusts)
    drawn, device, lock = types.SimpleNamespace(**json.loads(description)), model.load_device, threading.Lock()
    load, store = PLACES[drawn.place](model, transformer)
    make, write = MATERIALS[drawn.material], WRITES[drawn.write]
    views, step = (VIEWS[drawn.written_through], VIEWS[drawn.read_through]), [0]

    def start(tokens):
        store([view(each) for view, each in zip(views, make(drawn.rows, tokens, device), strict=True)])

    def act(moment):
        if moment in drawn.moments and step[0] >= drawn.first_step and load():
            write(load()[0])

    def change(tokens):
        if not load() and step[0] >= drawn.made_at:
            start(tokens)
        act("inside")
        if step[0] == drawn.locks_at:
            lock.locked()
        return tokens * torch.as_tensor(load()[1].mean(0)).to(tokens) if load() else tokens

    def wrapper(apply_model, call):
        if call["timestep"][0] == call["c"]["transformer_options"]["sample_sigmas"][0]:
            act("between samplings")
        act("before")
        output = apply_model(call["input"], call["timestep"], **call["c"])
        act("after")
        step[0] += 1
        return output * float(load()[1].mean()) if drawn.reads_outside and load() else output

    # With so many more, the mirror looks only at the tensors that have been used.
    drawn.others = [torch.zeros(1) for _ in range(drawn.others)]
    start(None) if drawn.made_at < 0 else store(None)
    SITES[drawn.site](model, transformer, change)
    model.set_model_unet_function_wrapper(wrapper)
