"""What a model family declares. See docs/contributing.md.

A family's model is a function of tokens: apart from attention, each output token depends only on that token's
own inputs, its position among them. So it can be run on any share of the tokens, and never learns that it is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import KeyMap
from ...weights.relayout import DiffusersLayout

# The arguments of a `pack` that differ from step to step.
PER_STEP_INPUTS = ("x", "timestep", "video", "audio", "next_sigma", "control")


@dataclass(frozen=True)
class Tokens:
    """An input that has one entry along `dim` for each token of `stream`, or a single entry for all of them."""

    tensor: Tensor
    stream: str
    dim: int = 1


@dataclass(frozen=True)
class ModelInputs:
    """One call, as the model's forward takes it."""

    # `Tokens`, other tensors and plain values. Dim 0 of every tensor is the batch, or 1 for all rows.
    inputs: dict[str, Any]
    # The stream of each `[batch, tokens, channels]` tensor that the forward returns.
    outputs: tuple[str, ...]
    # From those tensors to what ComfyUI expects.
    unpack: Callable[..., Any]


@dataclass(frozen=True)
class AttentionStreams:
    """The streams that an attention module's queries and keys come from, in the order it concatenates them."""

    queries: tuple[str, ...]
    keys: tuple[str, ...]


@dataclass(frozen=True)
class ParallelLayers:
    """A dimension inside a block that tensor parallel shares out. Layers that the block lacks are passed over."""

    # The layers whose outputs have it, and those whose inputs do. With no taker, the output is put together again.
    colwise: tuple[str, ...]
    rowwise: tuple[str, ...] = ()
    # The streams whose tokens go through a feed-forward.
    streams: tuple[str, ...] = ()
    # A maker's output is two halves that each have it.
    gated: bool = False
    # The module whose heads these are (those of its keys, if it has fewer),
    # and which of its processor's arguments are tables with the heads at dim 2.
    attention: str | None = None
    by_head: tuple[int, ...] = ()


def modules_like(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """A wildcard never spans a dot."""
    modules, dots = model.named_modules(), pattern.count(".")
    return {name: each for name, each in modules if name.count(".") == dots and fnmatchcase(name, pattern)}


def attention_heads(name: str, rowwise: str | None = None, by_head: tuple[int, ...] = ()) -> ParallelLayers:
    colwise = tuple(f"{name}.{layer}" for part in "qkv" for layer in (f"to_{part}", f"add_{part}_proj"))
    outputs = rowwise or f"{name}.to_out.0", f"{name}.to_add_out"
    return ParallelLayers(colwise, outputs, attention=name, by_head=by_head)


def feed_forward(name: str, *streams: str, gated: bool = False) -> ParallelLayers:
    return ParallelLayers((f"{name}.net.0.proj",), (f"{name}.net.2",), streams, gated)


@dataclass(frozen=True)
class Family:
    name: str
    # For the table of models in the docs.
    variants: str
    # A pattern for the usual names of its files, by which a template's model is told without the file.
    files: str
    # A file is of this family if it has all these weights.
    markers: tuple[str, ...]
    # Called on the meta device.
    build: Callable[[Header], nn.Module]
    keys: KeyMap
    # (model, **ComfyUI's call) -> Packed
    pack: Callable[..., ModelInputs]
    # The streams that workers share out. Each has the whole of any other.
    split: tuple[str, ...]
    # The lists of blocks, in the order they run, each with its blocks' inner dimensions.
    stacks: Mapping[str, tuple[ParallelLayers, ...]]
    # The arguments of a block that it returns changed, in the order that it returns them, with their streams.
    carried: Mapping[str, tuple[str, ...]]
    # (model, width, height, frames) -> the tokens in each stream, for `parallel-dit plan`.
    lengths: Callable[[Any, int, int, int], dict[str, int]]
    # Every attention module that the forward uses, by name, with `*` for a block's number.
    attention: Mapping[str, AttentionStreams]
    # What it reads besides a prompt, and the beginnings of the ids of the stock nodes that may reach inside it.
    reads: str = ""
    nodes: tuple[str, ...] = ()
    # Entries of `keys` that depend on the file, and the beginnings of names in it that nothing needs.
    more_keys: Callable[[Header], KeyMap] = lambda header: {}
    unused: tuple[str, ...] = ()
    # The stack that ComfyUI means by "double_block" and "single_block" when it skips blocks, and the one after whose
    # blocks it adds a ControlNet's "input" and "output". A block that has another's work to do as well can have a
    # `without_own_layers`, which is called when it is skipped.
    comfy_stacks: Mapping[str, str] = field(default_factory=dict)
    # Linear layers, and modules with none inside, that give the same at every step, each with its stream.
    # They must depend on no more than the sizes of the arguments in `PER_STEP_INPUTS`.
    run_cache: Mapping[str, str] = field(default_factory=dict)
    # Arguments of `pack` that stay on the CPU, because their values decide the sizes of other tensors.
    on_host: tuple[str, ...] = ()
    # Methods of the model that ComfyUI calls before it samples. They run whole on each worker.
    entry_points: tuple[str, ...] = ()
    # Patterns of the parameters that ComfyUI keeps in fp32 whatever the model's dtype.
    keep_fp32: Callable[[Any], tuple[str, ...]] = lambda model: ()
    # The first comfy-kitchen that has the kernels it calls, if an older one does for other families.
    least_kitchen: str | None = None
    # How to read the model as diffusers saves it, if that is supported.
    diffusers: DiffusersLayout | None = None

    def __post_init__(self) -> None:
        for name, site in self.attention.items():
            for streams in (site.queries, site.keys):
                if len({stream in self.split for stream in streams}) != 1:
                    raise ValueError(f"{self.name}: {name} concatenates split and whole streams. Split them all.")
