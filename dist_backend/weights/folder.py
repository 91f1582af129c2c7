"""A folder that holds one model, as diffusers saves it: a config, and safetensors shards with their index."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import name_some
from .header import Header, Weight, file_error
from .safetensors_file import read_safetensors

INDEXES = "*.safetensors.index*.json"
SINGLE = "diffusion_pytorch_model.safetensors"
_AGAIN = "Download the whole folder again."


def is_model_folder(folder: Path) -> bool:
    return any(folder.glob(INDEXES)) or ((folder / SINGLE).is_file() and (folder / "config.json").is_file())


def whole_model(path: str) -> str:
    """The folder, if `path` is only one of its shards."""
    is_shard = re.search(r"-\d+-of-\d+[.\w]*\.safetensors$", path) and is_model_folder(Path(path).parent)
    return str(Path(path).parent) if is_shard else path


def read_folder(path: str, stamp: str) -> Header:
    folder = Path(path)
    if not is_model_folder(folder):
        raise file_error(path, f"has no {SINGLE} and no index of shards. Choose the model's transformer folder.")
    # The shortest name is the one with no variant, such as fp16, in it.
    index = min(folder.glob(INDEXES), key=lambda each: (len(each.name), each.name), default=None)
    weight_map = _read_json(index).get("weight_map") if index else {}
    if not isinstance(weight_map, dict) or not all(isinstance(each, str) for each in weight_map.values()):
        raise file_error(path, f"has an index with no weight_map. {_AGAIN}")
    weights: dict[str, Weight] = {}
    metadata: dict[str, str] = {}
    for name in sorted(set(weight_map.values())) or [SINGLE]:
        if Path(name).name != name or not (folder / name).is_file():
            raise file_error(path, f"lacks the shard {name:.100}, which its index names. {_AGAIN}")
        shard = read_safetensors(str(folder / name))
        if twice := [key for key in shard.entries if key in weights]:
            raise file_error(path, f"has {name_some(twice)} in two shards. {_AGAIN}")
        weights |= shard.entries
        metadata |= shard.metadata
    if missing := [key for key in weight_map if key not in weights]:
        raise file_error(path, f"lacks {name_some(missing)}, which its index names. {_AGAIN}")
    if (folder / "config.json").is_file():
        metadata.setdefault("config", json.dumps({"folder": _read_json(folder / "config.json")}))
    return Header(path, stamp, weights, metadata)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise file_error(str(path.parent), f"has a {path.name} that cannot be read. {_AGAIN}") from None
