"""Patches that change or read what lies outside the model, and patches that leave traces there."""

import colorsys
import logging
import os
from pathlib import Path
from unittest import mock

import comfy.ldm.wan.model
import comfy.lora
import einops
import folder_paths
import simpleeval
import torch

from .common import UNDO, after_each_step, patch_node, ramp, replace_block


def replace(owner, name, value):
    UNDO.enter_context(mock.patch.object(owner, name, value, create=True))


@patch_node()
def TestReplacesLoraCode(model, transformer):
    UNDO.close()
    stock = comfy.lora.calculate_weight

    def twice(patches, weight, *args, **kwargs):
        return stock(patches, stock(patches, weight, *args, **kwargs), *args, **kwargs)

    replace(comfy.lora, "calculate_weight", twice)
    # So that stock, too, applies the LoRAs anew.
    model.add_patches({}, 1.0)


@patch_node()
def TestReplacesGelu(model, transformer):
    replace(torch.nn.GELU, "forward", lambda self, x: x.relu())


@patch_node()
def TestSwapsTorchFunctions(model, transformer):
    """No code of the pack's is involved."""
    replace(torch, "cos", torch.sin)


@patch_node()
def TestChangesCodeInPlace(model, transformer):
    code = (function := comfy.ldm.wan.model.sinusoidal_embedding_1d).__code__
    UNDO.callback(setattr, function, "__code__", code)
    function.__code__ = code.replace(co_consts=tuple(100 if each == 10000 else each for each in code.co_consts))


@patch_node()
def TestChangesConstant(model, transformer):
    """For MiniMax H3."""
    import comfy.ldm.minimax.model

    replace(comfy.ldm.minimax.model, "FRAME_RESCALE", 9.0)


def changed_after_each_step(model, read, write):
    """The first call, which is checked against stock, sees the value that a new process would."""
    replace_block(model, 0, lambda tokens: tokens * read())
    after_each_step(model, lambda: write(read() * 1.5))


@patch_node()
def TestReadsLibraryGlobal(model, transformer):
    replace(colorsys, "TWO_THIRD", colorsys.TWO_THIRD)
    changed_after_each_step(model, lambda: colorsys.TWO_THIRD, lambda value: setattr(colorsys, "TWO_THIRD", value))


@patch_node()
def TestCallsLibraryThatReadsItsGlobal(model, transformer):
    replace(simpleeval, "MAX_POWER", simpleeval.MAX_POWER)

    def change(tokens):
        try:
            return tokens * simpleeval.safe_power(1.1, 3)
        except simpleeval.NumberTooHigh:
            return tokens

    replace_block(model, 0, change)
    after_each_step(model, lambda: setattr(simpleeval, "MAX_" + str.upper("power"), 2))


@patch_node()
def TestCountsInLibrary(model, transformer):
    replace(einops, "calls_so_far", 0)

    def change(tokens):
        einops.calls_so_far += 1
        return tokens * (1 + einops.calls_so_far / 5)

    replace_block(model, 0, change)


@patch_node()
def TestReadsEnvironment(model, transformer):
    UNDO.enter_context(mock.patch.dict(os.environ))
    os.environ.pop("TEST_GAIN", None)
    changed_after_each_step(
        model, lambda: float(os.getenv("TEST_GAIN", "1")), lambda value: os.environ.update(TEST_GAIN=str(value))
    )


@patch_node()
def TestKeysById(model, transformer):
    gains = {id(transformer.blocks[0]): 1.5}
    for block in transformer.blocks:
        UNDO.enter_context(block.register_forward_hook(lambda module, args, out: out * gains.get(id(module), 1)))


@patch_node()
def TestGlobalHook(model, transformer):
    def hook(module, args, out):
        return ramp(out) if module is transformer.blocks[0].ffn[0] else None

    UNDO.enter_context(torch.nn.modules.module.register_module_forward_hook(hook))


@patch_node()
def TestUnderMode(model, transformer):
    class Rectified(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0].relu() if function is torch.nn.functional.gelu else function(*args, **(kwargs or {}))

    def wrapper(apply_model, call):
        with Rectified():
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


@patch_node(gain="FLOAT")
def TestKnowsItsProcess(model, transformer, gain):
    """Nothing that is sent could make this right."""
    home = os.getpid()
    replace_block(model, 0, lambda tokens: tokens * (gain if os.getpid() == home else 1))


@patch_node()
def TestDiffersByWorker(model, transformer):
    """From its second call on, the workers go through the same sums in different orders."""
    calls = []

    def change(tokens):
        calls.append(None)
        is_other = len(calls) > 1 and not Path("/proc/self/cmdline").read_bytes().endswith(b"\x000\0")
        means = {gain: (tokens * gain).mean(1, keepdim=True) for gain in ((0.9, 0.2) if is_other else (0.2, 0.9))}
        return tokens + means[0.2] - means[0.9]

    replace_block(model, 0, change)


@patch_node(tag="STRING")
def TestTalks(model, transformer, tag):
    def change(tokens):
        logging.info("%s logged", tag)
        logging.getLogger("test_pack").debug("%s hidden", tag)
        print(tag, "printed", torch.zeros_like(tokens[0, :, 0]) + 7, flush=True)
        return ramp(tokens)

    replace_block(model, 0, change)


@patch_node(name="STRING", how="STRING")
def TestWritesFiles(model, transformer, name, how):
    folder, calls = Path(folder_paths.get_output_directory(), name), []
    folder.mkdir(exist_ok=True)

    def change(tokens):
        calls.append(None)
        if len(calls) > 1 and how == "appends":
            with open(folder / "lines", "a") as file:
                file.write("a line\n")
        elif len(calls) > 1:
            torch.save(len(calls), str(folder / f"{len(os.listdir(folder))}-{os.getpid()}"))
        return ramp(tokens)

    replace_block(model, 0, change)
