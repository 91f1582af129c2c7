"""Finding a model by the name that ComfyUI lists it under."""

import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from ...benchmarks.checkout import find_comfyui
from ..errors import InputError, name_some

MODELS, ENCODERS, VAES = ("diffusion_models", "unet", "checkpoints", "diffusers"), ("text_encoders", "clip"), ("vae",)
_EXTENSIONS = (".safetensors", ".sft", ".gguf")


def find_model(name: Path, comfyui: Path | None, folders: Sequence[str] = MODELS) -> Path:
    """A path as it is. Otherwise a file in ComfyUI's folders, whose subfolder and extension may be left out."""
    if (path := name.expanduser()).exists() or path.is_absolute():
        return path
    if not (comfyui := comfyui.expanduser() if comfyui else find_comfyui()):
        raise InputError(f"There is no {name}, and no ComfyUI to look in. Give the model's path, or --comfyui.")
    wanted, roots = name.as_posix().replace("\\", "/"), list(_roots(comfyui, folders))
    # On a clash the earlier folder wins, as in ComfyUI.
    if found := next((root / wanted for root in roots if (root / wanted).exists()), None):
        return found
    files = {each.relative_to(root).as_posix(): each for root in reversed(roots) for each in _models_in(root)}
    matches = sorted(each for each in files if wanted.lower() in _short_names(each.lower()))
    if len(matches) == 1:
        return files[matches[0]]
    if matches:
        raise InputError(f"Several models are called {name}: {name_some(matches)}. Give one of these names.")
    close = difflib.get_close_matches(wanted, files, cutoff=0.5)
    remedy = f"Is it {' or '.join(close)}?" if close else "Give the model's path, or another --comfyui."
    raise InputError(f"There is no {name}, here or in the model folders of {comfyui}. {remedy}")


def _short_names(name: str) -> set[str]:
    names = name, name.rpartition("/")[2]
    return {*names, *(each.rpartition(".")[0] for each in names)}


def _models_in(root: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(root, followlinks=True):
        yield from (Path(folder, name) for name in names if name.lower().endswith(_EXTENSIONS))


def _roots(comfyui: Path, folders: Sequence[str]) -> Iterator[Path]:
    yield from (comfyui / "models" / name for name in folders)
    if not (extra := comfyui / "extra_model_paths.yaml").is_file():
        return
    try:
        for section in filter(None, (yaml.safe_load(extra.read_bytes()) or {}).values()):
            base = comfyui / Path(os.path.expandvars(section.get("base_path", ""))).expanduser()
            lines = (line for name in folders for line in (section.get(name) or "").splitlines())
            yield from (base / line.strip() for line in lines if line.strip())
    except (yaml.YAMLError, AttributeError, TypeError):
        raise InputError(f"{extra} cannot be read. Mend it, or give the model's path.") from None
