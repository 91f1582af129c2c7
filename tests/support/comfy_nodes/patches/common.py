"""What the patching nodes share."""

import contextlib

import torch

from ..registry import node, put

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
