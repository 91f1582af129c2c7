"""diffusers' own transformers and VAEs in a worker, which builds them from their folders."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..protocol.plain_calls import PlainCall
from ..weights.files import read_part
from ..worker.engine_context import EngineContext
from ..worker.module_weights import FETCH, FetchedLinear, ModuleWeights
from ..worker.plain_engine import PlainEngine, Weights
from .plain_data import KINDS, model_class, without_weights

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


class DiffusersEngine(PlainEngine):
    kinds, methods, private_attributes = KINDS, ("forward", "encode", "decode"), (FETCH,)

    def __init__(self, device: torch.device, file: tuple[str, str] | None) -> None:
        super().__init__(device)
        assert file is not None
        self._header = read_part(file[0], "")
        if self._header.stamp != file[1]:
            raise self._header.error("changed on disk after it was loaded. Load the pipeline again.")

    def is_by_token(self, layer: nn.Module) -> bool:
        return type(layer) in (nn.Linear, FetchedLinear)

    def build(self, recipe: Any, parts: int) -> tuple[nn.Module, Weights]:
        with without_weights():
            model = model_class(recipe["class"]).from_config(recipe["config"]).eval()
        for path, attributes in recipe["attributes"].items():
            _assign(model.get_submodule(path), attributes)
        stored = {name: self._header.entries[name].data for name in model.state_dict()}
        return model, ModuleWeights(model, stored, recipe["dtypes"], self.device, parts)

    def run(self, model: nn.Module, call: PlainCall, context: EngineContext) -> Any:
        _assign(model, call.settings)
        return getattr(model, call.method)(*call.args, **call.kwargs)


def _assign(module: nn.Module, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if callable(getattr(type(module), name, None)) or name in _OF_EVERY_MODULE:
            raise InputError(f"a model with another {name}")
        setattr(module, name, value)
