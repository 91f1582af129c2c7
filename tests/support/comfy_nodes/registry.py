"""Making a node of a function."""

import os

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
