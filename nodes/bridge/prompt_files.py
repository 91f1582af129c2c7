"""The models that the running prompt will load, known by their files before its loaders have run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import folder_paths
from comfy_execution.graph_utils import is_link

from ...dist_backend.weights.copies import size_of
from .devices import MODEL_NODES
from .prompt_graph import needed_nodes, running_prompts

# By the name of a loader's input, the folders that it may be a file of.
_FOLDERS = {"unet_name": ("diffusion_models", "diffusers"), "ckpt_name": ("checkpoints",), "vae_name": ("vae",)}
_SIZES = ("width", "height", "length", "batch_size")
_PARALLEL_VAE = "ParallelDiTVAELoader"


class PromptFiles(NamedTuple):
    # For each model that runs on the workers, its file and that file's bytes. Those are "" and 0 if it is not known.
    models: list[tuple[str, int]]
    # By path, the bytes of the VAEs that ComfyUI loads and of those that the workers do.
    vaes: dict[str, int]
    parallel_vaes: dict[str, int]
    has_encoder: bool
    # Those that its nodes have, on which their need of memory depends.
    sizes: list[object]

    @classmethod
    def read(cls) -> "PromptFiles":
        found, nodes = cls([], {}, {}, False, []), needed_nodes(running_prompts())
        for node in nodes.values():
            inputs, kind = node.get("inputs", {}), node.get("class_type")
            source = [*_model_chain(node, nodes)] if kind in MODEL_NODES else []
            # An Apply after one of our loaders makes no further model.
            if source and not any(each.get("class_type") in MODEL_NODES for each in source[1:]):
                files = (each for node in source for name in ("unet_name", "ckpt_name") for each in _file(node, name))
                found.models.append(next(files, ("", 0)))
            (found.parallel_vaes if kind == _PARALLEL_VAE else found.vaes).update(_file(node, "vae_name"))
            found.sizes.extend(inputs[name] for name in _SIZES if name in inputs)
        return found._replace(has_encoder=any("clip" in node.get("inputs", {}) for node in nodes.values()))

    @property
    def model_bytes(self) -> int:
        return sum(size for _, size in self.models)

    def others_than(self, path: str) -> float:
        """The other models' size, as a multiple of this one's."""
        own = dict(self.models).get(path)
        return self.model_bytes / own - 1 if own else max(0, len(self.models) - 1)


def _model_chain(node: Mapping[str, Any], nodes: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The node, and those that its MODEL comes through."""
    yield node
    if is_link(link := node.get("inputs", {}).get("model")) and link[0] in nodes:
        yield from _model_chain(nodes[link[0]], nodes)


def _file(node: Mapping[str, Any], name: str) -> list[tuple[str, int]]:
    value = node.get("inputs", {}).get(name)
    for folder in _FOLDERS[name] if isinstance(value, str) else ():
        for path in (os.path.join(root, value) for root in folder_paths.get_folder_paths(folder)):
            with suppress(OSError):
                return [(path, size_of(path))]
    return []
