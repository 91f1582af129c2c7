"""The files from which the workers read a model that this process has loaded, and giving its weights up."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from ..errors import InputError, name_some
from ..planning.config import CACHE_VARIABLE
from ..pool import ModelSpec
from ..weights.files import file_stamp, read_part
from ..weights.folder import is_model_folder
from ..weights.reader import read_tensor
from .plain_data import without_weights

log = logging.getLogger("parallel_dit")


def spec_of(module: Any, name: str, scratch: Callable[[], Path]) -> ModelSpec:
    folder = _folder_of(module, name, scratch)
    if spare := sorted(read_part(str(folder), "").entries.keys() - module.state_dict().keys()):
        log.warning("Parallel DiT: the %s has tensors that its model does not use: %s", name, name_some(spare))
    return ModelSpec(str(folder.resolve()), file_stamp(str(folder)), module.dtype, module.dtype)


def _folder_of(module: Any, name: str, scratch: Callable[[], Path]) -> Path:
    """The folder that the module came from, if its weights are unchanged. Otherwise they are saved under `scratch`."""
    weights, origin = module.state_dict(), module.config.get("_name_or_path")
    for folder in (Path(origin), Path(origin, name)) if origin else ():
        if is_model_folder(folder) and _holds(folder, weights):
            return folder
    if any(weight.is_meta for weight in weights.values()):
        raise InputError(f"The {name}'s weights are neither in memory nor in safetensors files. Use a folder of those.")
    try:
        module.save_pretrained(folder := scratch() / name)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The {name}'s changed weights cannot be saved for the workers ({error}). "
            f"Free space in the cache folder, or set {CACHE_VARIABLE} to another."
        ) from None
    return folder


def _holds(folder: Path, weights: dict[str, torch.Tensor]) -> bool:
    entries = read_part(str(folder), "").entries
    return all(
        key in entries
        and (weight.is_meta or torch.equal(read_tensor(entries[key].data).to(weight.dtype), weight.cpu()))
        for key, weight in weights.items()
    )


def is_matrix(name: str, weight: torch.Tensor) -> bool:
    """Whether it is one of the layers' large weights. A pipeline may read the others, such as a VAE's statistics."""
    return name.rpartition(".")[2] == "weight" and weight.ndim > 1


def without_matrices(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    """What `from_pretrained` gives, less the large weights. None if the files need more than reading."""
    config, usual = kind.load_config(folder), torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with without_weights():
            model = kind.from_config(config).eval()
    finally:
        torch.set_default_dtype(usual)
    entries, weights, exact = read_part(str(folder), "").entries, model.state_dict(), model._keep_in_fp32_modules or ()
    is_as_stored = all(name in entries and entries[name].data.shape == each.shape for name, each in weights.items())
    if "quantization_config" in config or not is_as_stored:
        return None
    for name, each in weights.items():
        weights[name] = each if is_matrix(name, each) else read_tensor(entries[name].data)
        if each.is_floating_point():
            weights[name] = weights[name].to(dtype if {*exact}.isdisjoint(name.split(".")) else torch.float32)
    model.load_state_dict(weights, assign=True)
    model.register_to_config(_name_or_path=str(folder))
    return model


class FolderWeights:
    """Takes a model's matrices away. A module that is called in this process gets them back from the folder."""

    def __init__(self, model: nn.Module, folder: str, device: Callable[[], torch.device]) -> None:
        self._entries, self._device = read_part(folder, "").entries, device
        self._paths = {module: path for path, module in model.named_modules()}
        for module in self._paths:
            for name, weight in module.named_parameters(recurse=False):
                if is_matrix(name, weight):
                    module._parameters[name] = nn.Parameter(weight.to("meta"), requires_grad=False)
        self._hook()

    def _hook(self) -> None:
        self._hooks = {each: each.register_forward_pre_hook(self._before_call) for each in self._paths}

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        for each in self._hooks.values():
            each.remove()
        try:
            yield
        finally:
            self._hook()

    def _before_call(self, module: nn.Module, args: object) -> None:
        self.restore(module)

    def restore(self, module: nn.Module) -> None:
        for each in module.modules():
            if hook := self._hooks.pop(each, None):
                hook.remove()
            for name, weight in each.named_parameters(recurse=False):
                if weight.is_meta:
                    stored = read_tensor(self._entries[f"{self._paths[each]}.{name}".lstrip(".")].data)
                    each._parameters[name] = nn.Parameter(stored.to(weight.dtype), requires_grad=False)
        module.to(self._device())
