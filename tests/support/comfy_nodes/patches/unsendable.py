"""Patches that cannot leave ComfyUI's process."""

import os
import threading

import folder_paths

from .common import UNDO, patch_node, ramp, replace_block


@patch_node()
def TestHoldsLock(model, transformer):
    lock = threading.Lock()

    def locked(tokens):
        with lock:
            return ramp(tokens)

    replace_block(model, 0, locked)


@patch_node(name="STRING")
def TestHoldsFile(model, transformer, name):
    """It writes a line at each call."""
    path = os.path.join(folder_paths.get_output_directory(), name)
    file = UNDO.enter_context(open(path, "w"))  # noqa: SIM115

    def logged(tokens):
        print(*tokens.shape, file=file, flush=True)
        return ramp(tokens)

    replace_block(model, 0, logged)
