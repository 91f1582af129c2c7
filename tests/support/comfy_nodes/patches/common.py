"""What the patching nodes share."""

import contextlib
from unittest import mock

import torch

from ..registry import from_the_pack, node, put

# What `TestUndoPatches` takes back: changes to ComfyUI itself, and open files.
UNDO = contextlib.ExitStack()


def patch_node(**inputs):
    """Makes a node of a function that is given a clone of the MODEL, and the transformer inside it."""

    def register(function):
        def run(model, **values):
            function(clone := model.clone(), clone.get_model_object("diffusion_model"), **values)
            return (clone,)

        run.__name__ = function.__name__
        always = classmethod(lambda cls, **values: float("nan"))
        node({"model": "MODEL", **inputs}, ("MODEL",), IS_CHANGED=always)(run)
        return function

    return register


@node({"name": "STRING"}, is_output=True)
def TestUndoPatches(name):
    UNDO.close()
    return put(name, None)


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ramp(tokens):
    """`[batch, tokens, dim]`, each scaled by its place. Wrong if it is given only some of the tokens."""
    return tokens * torch.linspace(0.5, 1.5, tokens.shape[1]).to(tokens)[:, None]


def replace_block(model, index, change):
    def replacement(arguments, others):
        return {"img": change(others["original_block"](arguments)["img"])}

    model.set_model_patch_replace(replacement, "dit", "double_block", index)


def hook_first_block(transformer, change):
    UNDO.enter_context(transformer.blocks[0].register_forward_hook(lambda module, args, out: change(out)))


def after_each_step(model, action):
    model.set_model_sampler_post_cfg_function(lambda arguments: (action(), arguments["denoised"])[1])


def forget_verdicts(trusts):
    """With `trusts`, no code is checked against stock until the patches are undone."""
    verdicts = from_the_pack("nodes.bridge.model.verification").VERDICTS
    verdicts.__init__()
    if trusts:
        UNDO.enter_context(mock.patch.object(verdicts, "admit", lambda *arguments: None))


@node({"trusts": "BOOLEAN", "name": "STRING"}, is_output=True)
def TestForgetVerdicts(trusts, name):
    forget_verdicts(trusts)
    return put(name, None)
