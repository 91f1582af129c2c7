"""The models that a loader offers: the stock loader's files, and also GGUF files and diffusers' folders."""

import os
from pathlib import Path

import folder_paths

from ....dist_backend.errors import InputError
from ....dist_backend.weights.folder import is_model_folder, whole_model

_FOLDER = "diffusion_models"


def diffusion_models() -> list[str]:
    return sorted({*folder_paths.get_filename_list(_FOLDER), *_others()})


def find_diffusion_model(name: str) -> str:
    path = folder_paths.get_full_path(_FOLDER, name) or _others().get(name)
    if path is None:
        raise InputError(f"There is no model {name!r:.200} in models/{_FOLDER}. Refresh the list, and choose again.")
    return whole_model(path)


def _others() -> dict[str, str]:
    """The paths of GGUF files and diffusers folders by name. On a clash the earlier root wins, as in ComfyUI."""
    found: dict[str, str] = {}
    for root in (*folder_paths.get_folder_paths(_FOLDER), *folder_paths.get_folder_paths("diffusers")):
        files = folder_paths.recursive_search(root, excluded_dir_names=[".git"])[0]
        folders = {os.path.dirname(name) for name in files if name.endswith(".safetensors")} - {""}
        names = [name for name in files if name.lower().endswith(".gguf")]
        names += [name for name in folders if _is_transformer(Path(root, name))]
        found = {name: os.path.join(root, name) for name in names} | found
    return found


def _is_transformer(folder: Path) -> bool:
    in_pipeline = (folder.parent / "model_index.json").exists()
    return is_model_folder(folder) and (folder.name.startswith("transformer") or not in_pipeline)
