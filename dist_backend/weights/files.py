"""Opening a model by its path, whatever the container. Only headers are read."""

import hashlib
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from .folder import read_folder
from .gguf_file import MAGIC, read_gguf
from .header import Header, file_error, stamp_of
from .safetensors_file import read_safetensors

PREFIXES = ("model.diffusion_model.", "model.model.", "net.", "model.")


def file_stamp(path: str) -> str:
    """A string that changes when the file does, or when any of the model's files in the folder does."""
    if not os.path.isdir(path):
        return stamp_of(os.stat(path))
    files = sorted(each for each in Path(path).iterdir() if each.suffix in (".json", ".safetensors") and each.exists())
    return hashlib.sha256(repr([(each.name, stamp_of(each.stat())) for each in files]).encode()).hexdigest()[:32]


def is_gguf(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_header(path: str) -> Header:
    whole = _read_whole(path)
    counts = Counter(next((each for each in PREFIXES if key.startswith(each)), "") for key in whole.entries)
    # As in ComfyUI: the commonest of the first three, or else the last.
    prefix = next((each for each in (max(PREFIXES[:-1], key=counts.__getitem__), PREFIXES[-1]) if counts[each] > 5), "")
    return _under_prefix(whole, prefix)


def read_part(path: str, prefix: str) -> Header:
    """The header of another model that the file holds under `prefix`, such as a checkpoint's VAE."""
    return _under_prefix(_read_whole(path), prefix)


def _under_prefix(whole: Header, prefix: str) -> Header:
    inside = {key.removeprefix(prefix): weight for key, weight in whole.entries.items() if key.startswith(prefix)}
    return replace(whole, entries=inside)


def _read_whole(path: str) -> Header:
    try:
        if os.path.isdir(path):
            return read_folder(path, file_stamp(path))
        return read_gguf(path) if is_gguf(path) else read_safetensors(path)
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}. Check the file and its permissions.") from None
