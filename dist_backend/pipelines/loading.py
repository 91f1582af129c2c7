"""Finding a pipeline by its hub name or folder, and loading all of it but the weights that the workers read."""

import inspect
import json
import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from safetensors import SafetensorError

from ..errors import InputError
from ..weights.folder import is_model_folder
from .parallel import VAE, is_transformer
from .plain_data import model_class
from .source import without_matrices

_INDEX = "model_index.json"


@dataclass(frozen=True)
class Source:
    """`model` is a folder or a hub name."""

    model: str
    download_dir: Path | None = None
    trust_remote_code: bool = False

    def index(self) -> dict[str, Any]:
        """Read and check model_index.json. For a hub model, only that small file is downloaded."""
        folder = Path(self.model).expanduser()
        if not folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.model):
            path = Path(self._from_hub(huggingface_hub.hf_hub_download, self.model, _INDEX))
        elif not (path := folder / _INDEX).is_file():
            raise InputError(f"{self.model} is neither a hub name nor a folder with a {_INDEX}. Check --model.")
        try:
            index = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{path} cannot be read. Download the model again.") from None
        if not isinstance(getattr(diffusers, name := str(index.get("_class_name")), None), type):
            raise InputError(
                f"{self.model} needs the pipeline {name:.80}, which this diffusers lacks. Update diffusers."
            )
        if not any(map(is_transformer, index)):
            raise InputError(f"{name} has no transformer to share out. Choose another model, or use plain diffusers.")
        libraries = {name: each[0] for name, each in index.items() if isinstance(each, list) and each and each[0]}
        own = [name for name, library in libraries.items() if not _is_installed(library)]
        if own and not self.trust_remote_code:
            raise InputError(
                f"{self.model} runs code of its own for its {own[0]}. If you trust it, add --trust_remote_code."
            )
        return index

    def folder(self) -> Path:
        if (folder := Path(self.model).expanduser()).exists():
            return folder
        download = diffusers.DiffusionPipeline.download
        return Path(self._from_hub(download, self.model, trust_remote_code=self.trust_remote_code))

    def _from_hub(self, fetch: Any, *args: Any, **kwargs: Any) -> str:
        try:
            return fetch(*args, cache_dir=self.download_dir and str(self.download_dir.expanduser()), **kwargs)
        except Exception as error:
            # The hub's client has errors of many classes, and so has the HTTP library under it.
            raise InputError(
                f"{self.model} is not a folder here, and the hub did not give it ({_first_line(error)}). "
                "Check --model, the network, and `hf auth login` for a gated model."
            ) from None


def _is_installed(library: object) -> bool:
    """A part's code may also lie beside one of diffusers' pipelines."""
    return library in ("diffusers", "transformers") or hasattr(diffusers.pipelines, str(library))


def _first_line(error: Exception) -> str:
    return textwrap.shorten(str(error).strip().partition("\n")[0] or type(error).__name__, 200)


def parameters_of(pipeline: Any) -> set[str]:
    return set(inspect.signature(pipeline.__call__).parameters)


def pipeline_class(index: dict[str, Any], with_image: bool) -> Any:
    """The class to load. Flux's folders serve for image-to-image too, while Wan has separate weights for it."""
    name = index["_class_name"]
    return getattr(diffusers, "FluxImg2ImgPipeline" if with_image and name == "FluxPipeline" else name)


def load(source: Source, index: dict[str, Any], kind: Any, dtype: torch.dtype, in_memory: Collection[str] = ()) -> Any:
    """`in_memory` names the models whose weights are loaded here all the same, to be changed."""
    folder, parts = source.folder(), {}
    for name in (name for name in index if (is_transformer(name) or name == VAE) and any(index[name] or ())):
        library, class_name = index[name]
        if library != "diffusers" or not (model := model_class(class_name)):
            raise InputError(f"{source.model} has a {name} of its own, {class_name}, which the workers cannot run.")
        if not is_model_folder(folder / name):
            raise InputError(f"{folder / name} has no safetensors weights. Download the model again, with those.")
        # Wan's authors advise fp32 for its VAE.
        own_dtype = torch.float32 if class_name == "AutoencoderKLWan" else dtype
        unread = None if name in in_memory else without_matrices(model, folder / name, own_dtype)
        parts[name] = unread or _from_pretrained(source, model, folder / name, dtype=own_dtype)
    return _from_pretrained(source, kind, folder, dtype=dtype, trust_remote_code=source.trust_remote_code, **parts)


def _from_pretrained(source: Source, kind: Any, folder: Path, **options: Any) -> Any:
    try:
        return kind.from_pretrained(folder, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{source.model} cannot be loaded ({_first_line(error)}). Download it again.") from None
