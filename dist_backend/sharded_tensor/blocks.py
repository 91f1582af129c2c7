"""Finding a model's blocks and linear layers. A block is a member of a list of modules with two such layers."""

from collections import Counter
from collections.abc import Iterator, Mapping

from torch import nn

from ..utils.block_lists import main_by_size

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features") and not module._modules


def blocks_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        is_member = isinstance(module, _LISTS) and not isinstance(child, _LISTS)
        if is_member and sum(map(is_linear, child.modules())) >= 2:
            yield prefix + name, child
        else:
            yield from blocks_in(child, f"{prefix}{name}.")


def input_widths(block: nn.Module) -> set[int]:
    return {each.in_features for each in filter(is_linear, block.modules())}  # type: ignore[misc]


def list_of(block: str) -> str:
    return block.rpartition(".")[0]


def main_lists(blocks: Mapping[str, nn.Module]) -> set[str]:
    sizes: Counter[str] = Counter()
    for name, block in blocks.items():
        sizes[list_of(name)] += sum(each.in_features * each.out_features for each in filter(is_linear, block.modules()))  # type: ignore[operator, misc]
    return main_by_size(sizes)


def staged_blocks(blocks: Mapping[str, nn.Module]) -> list[str]:
    """Those that stages share out, in order."""
    main = main_lists(blocks)
    return [name for name in blocks if list_of(name) in main]
