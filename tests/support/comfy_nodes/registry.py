"""Making a node of a function."""

import importlib
import os
import sys
from unittest import mock

import comfy.memory_management
import folder_paths
import torch

NODE_CLASS_MAPPINGS = {}


def node(inputs, outputs=(), is_output=False, **more):
    def register(function):
        NODE_CLASS_MAPPINGS[function.__name__] = type(
            function.__name__,
            (),
            {
                "INPUT_TYPES": classmethod(lambda cls: {"required": {name: (kind,) for name, kind in inputs.items()}}),
                "RETURN_TYPES": outputs,
                "OUTPUT_NODE": is_output,
                "FUNCTION": "run",
                "CATEGORY": "tests",
                "run": staticmethod(function),
                **more,
            },
        )
        return function

    return register


def put(name, value):
    torch.save(value, os.path.join(folder_paths.get_output_directory(), name))
    return ()


def with_all_weights():
    """Under dynamic VRAM, ComfyUI's linear layers have no weights until a file's are loaded. Within this they do."""
    return mock.patch.object(comfy.memory_management, "aimdo_enabled", False)


def from_the_pack(module):
    """The pack's package is named after its folder."""
    bridge = next(each for each in list(sys.modules) if each.endswith(".nodes.bridge"))
    return importlib.import_module(bridge.removesuffix("nodes.bridge") + module)
