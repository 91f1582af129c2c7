"""What a model family declares. docs/adding-a-family.md is the guide to writing one.

A family's model is a function of tokens: apart from attention, each output token depends only on that token's
own inputs, which include its position. So a worker can run it unchanged on any share of the tokens.

A stream is a named sequence of tokens, such as "text" or "image". A stack is a list of blocks in the model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import KeyMap
from ...weights.relayout import DiffusersLayout

# The arguments of a `pack` that differ from step to step.
PER_STEP_INPUTS = ("x", "timestep", "video", "audio", "next_sigma", "control")
# ("q", "k" or "v", the tokens of each stream or only of the last, their rope table) -> their heads, streams end to end.
Project = Callable[[str, Sequence[Tensor], Any], Tensor]


@dataclass(frozen=True)
class Tokens:
    """An input that has one entry along `dim` for each token of `stream`, or a single entry for all of them."""

    tensor: Tensor
    stream: str
    dim: int = 1


@dataclass(frozen=True)
class ModelInputs:
    """What a family's `pack` returns: the arguments of one forward, and how to read its outputs."""

    # The forward's keyword arguments: `Tokens`, other tensors and plain values. Dim 0 of a tensor is the batch, or 1.
    inputs: dict[str, Any]
    # The stream of each `[batch, tokens, channels]` tensor that the forward returns.
    outputs: tuple[str, ...]
    # Turns those tensors, once they are joined, into what ComfyUI expects.
    unpack: Callable[..., Any]


@dataclass(frozen=True)
class AttentionStreams:
    """The streams that an attention module's queries and keys come from, in the order it concatenates them."""

    queries: tuple[str, ...]
    keys: tuple[str, ...]


@dataclass(frozen=True)
class ParallelLayers:
    """The layers of a block that share a dimension which tensor parallel cuts. Any that a block lacks are ignored."""

    # The layers cut by their outputs, and those cut by their inputs. With no `rowwise`, the output is gathered again.
    colwise: tuple[str, ...]
    rowwise: tuple[str, ...] = ()
    # The streams whose tokens go through a feed-forward.
    streams: tuple[str, ...] = ()
    # Whether a colwise layer's output is two halves, a gate and a value, which are each cut alike.
    gated: bool = False
    # The attention module, if the dimension is its heads (those of its keys, if it has fewer of them).
    attention: str | None = None
    # The indices of its processor's arguments that have the heads at dim 2, such as rope tables.
    by_head: tuple[int, ...] = ()


def modules_like(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """The modules whose names match the glob `pattern`, in which a wildcard never spans a dot."""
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
    """How to recognise, build, call and split one kind of model."""

    name: str
    # The versions that are supported, as text for the table of models in the docs.
    variants: str
    # A regex for its usual file names. It identifies the model in a workflow template, where there is no file to read.
    files: str
    # A file is of this family if it has all these weights.
    markers: tuple[str, ...]
    # Makes the model from the shapes in a file's header. It is called on the meta device, so it allocates nothing.
    build: Callable[[Header], nn.Module]
    # From the names of weights in the file to those in the model.
    keys: KeyMap
    # (model, **the arguments of ComfyUI's call) -> the forward's inputs. It sees every token, before any split.
    pack: Callable[..., ModelInputs]
    # The streams whose tokens are divided among the workers. Every worker has the whole of any other stream.
    split: tuple[str, ...]
    # The model's stacks, by attribute and in the order they run, each with what tensor parallel cuts in its blocks.
    stacks: Mapping[str, tuple[ParallelLayers, ...]]
    # The arguments that a block updates for the next, in the order that it returns them, each with its streams.
    carried: Mapping[str, tuple[str, ...]]
    # (model, width, height, frames) -> the number of tokens in each stream, for the estimates of `parallel-dit plan`.
    lengths: Callable[[Any, int, int, int], dict[str, int]]
    # The streams of every attention module that the forward uses, by module name, with `*` for a block's number.
    attention: Mapping[str, AttentionStreams]
    # The conditioning that it reads besides a prompt, as text for the table of models.
    reads: str = ""
    # Prefixes of the ids of the stock nodes that act inside the model, and are supported for this family.
    nodes: tuple[str, ...] = ()
    # More entries for `keys`, where they depend on the file, such as on its number of blocks.
    more_keys: Callable[[Header], KeyMap] = lambda header: {}
    # Prefixes of the names of tensors in the file that the model does not load.
    unused: tuple[str, ...] = ()
    # The stack that each of ComfyUI's names means: "double_block" and "single_block" when it skips blocks, and "input"
    # and "output" when it adds a ControlNet's residuals after them. A block that also runs a side chain, as in VACE,
    # can define `without_own_layers`, which is called instead when the block is skipped.
    comfy_stacks: Mapping[str, str] = field(default_factory=dict)
    # Modules whose output is the same at every step, and so is cached, each with its stream. Each takes one tensor,
    # and may depend on the sizes of the arguments in `PER_STEP_INPUTS` but not on their values. Outside a block, each
    # must be a linear layer or contain none.
    run_cache: Mapping[str, str] = field(default_factory=dict)
    # Arguments of `pack` that stay on the CPU, because their values decide the sizes of other tensors.
    on_host: tuple[str, ...] = ()
    # Methods of the model that ComfyUI calls before it samples. They run whole on each worker.
    entry_points: tuple[str, ...] = ()
    # (model) -> globs for the parameters that ComfyUI keeps in fp32 whatever the model's dtype.
    keep_fp32: Callable[[Any], tuple[str, ...]] = lambda model: ()
    # The oldest comfy-kitchen that has the kernels it calls, if it needs a newer one than other families do.
    least_kitchen: str | None = None
    # How to read the model as diffusers saves it, if that is supported.
    diffusers: DiffusersLayout | None = None

    def __post_init__(self) -> None:
        for name, site in self.attention.items():
            for streams in (site.queries, site.keys):
                if len({stream in self.split for stream in streams}) != 1:
                    raise ValueError(f"{self.name}: {name} concatenates split and whole streams. Split them all.")
