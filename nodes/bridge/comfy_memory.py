"""What ComfyUI has on the workers' GPUs: which of it the running prompt needs, and making room."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import comfy.model_management as management

from ...dist_backend.pool import ModelSpec
from ...dist_backend.pool.host_memory import HostMemory, Neighbour, Neighbours
from ...dist_backend.utils.devices import RESERVED_BYTES, gpu_count
from .prompt_files import PromptFiles
from .prompt_graph import running_prompts

# ComfyUI asks for this many times the bytes that a model has yet to load.
_MARGIN = 1.1
# What an idle worker's allocator may hold beyond its weights.
_ROUNDING_BYTES = 2**25


class ComfyMemory(HostMemory):
    def __init__(self) -> None:
        # The patchers of the text encoders in the latest prompt that used any.
        self._encoders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._encoded_in: tuple[str, ...] = ()
        # For prompts with the files and sizes of the latest: by device, the workers' weights that ComfyUI has left.
        self._files: PromptFiles | None = None
        self._ceilings: dict[str, float] = {}

    def note_encoder(self, patchers: Sequence[Any]) -> None:
        if self._encoded_in != (prompts := running_prompts()):
            self._encoders, self._encoded_in = weakref.WeakSet(), prompts
        self._encoders.update(patchers)

    def note_ceiling(self, device: str, size: int) -> None:
        """ComfyUI has had to ask for room, and has left the workers that many bytes there."""
        if self._files == PromptFiles.read():
            self._ceilings[device] = size

    def neighbours(self, model: ModelSpec) -> Neighbours | None:
        if self._files != (files := PromptFiles.read()):
            self._files, self._ceilings = files, {}
        if not (files.has_encoder or files.vaes or files.parallel_vaes or files.models[1:]):
            return None
        weights, loaded, patchers = defaultdict[str, float](float), defaultdict[str, int](int), self._patchers(files)
        for each in patchers:
            loaded[device := str(each.load_device)] += (size := each.loaded_size())
            weights[device] += size + _MARGIN * max(0, each.model_size() - size)
        unloaded = (size for path, size in files.vaes.items() if not any(_is_from(each, path) for each in patchers))
        weights[str(management.vae_device())] += _MARGIN * sum(unloaded)
        working, on_each = (
            management.minimum_inference_memory() - RESERVED_BYTES + _ROUNDING_BYTES,
            sum(files.parallel_vaes.values()),
        )
        by_device = {
            device: Neighbour(
                weights[device] + on_each,
                loaded[device],
                working * bool(weights[device]),
                self._ceilings.get(device, math.inf),
            )
            for device in (f"cuda:{number}" for number in range(gpu_count()))
        }
        return Neighbours(by_device, files.others_than(model.path))

    def _patchers(self, files: PromptFiles) -> list[Any]:
        """Those of the prompt's encoders, and of its VAEs that have been loaded. Clones count once."""
        loaded = (each.model for each in management.current_loaded_models if each.model)
        vaes = (each for each in loaded if any(_is_from(each, path) for path in files.vaes))
        return list({id(each.model): each for each in (*(self._encoders if files.has_encoder else ()), *vaes)}.values())

    def make_room(self, devices: Sequence[str], wanted: int, spares_neighbours: bool) -> None:
        loaded = management.current_loaded_models
        ours = [entry for entry in loaded if getattr(entry.model, "is_weightless", False)]
        # The list is newest first. What was loaded with the model being sampled, or after it, belongs to the same run.
        sampled = next((at for at, entry in enumerate(loaded) if getattr(entry.model, "is_sampling", False)), 0)
        spared = [each for entry in ours for each in getattr(entry.model, "companions", ())]
        spared += self._patchers(self._files) if spares_neighbours and self._files else ()
        models = [each.model for each in spared]
        keep = [*ours, *loaded[:sampled], *(entry for entry in loaded if getattr(entry.model, "model", None) in models)]
        for device in {entry.device for entry in loaded if entry not in keep and str(entry.device) in devices}:
            management.free_memory(wanted + management.minimum_inference_memory(), device, keep_loaded=keep)
        # What ComfyUI has freed is of no use to another process until its allocator lets go.
        management.soft_empty_cache()


def _is_from(patcher: Any, path: str) -> bool:
    arguments = (getattr(patcher, "cached_patcher_init", None) or (None, ()))[1]
    return any(each == path for each in arguments if type(each) is str)
