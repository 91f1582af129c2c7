"""PipeFusion: which blocks a stage has, and its links to its neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..utils.shares import end_to_end, shares
from .group import Group


def stage_blocks(blocks: int, stages: int, counts: Sequence[int], model: str) -> list[range]:
    if stages > blocks:
        raise InputError(
            f"pipefusion_parallel_degree is {stages}, but {model} has only {blocks} block(s). "
            f"Set it to {blocks} or less."
        )
    even = shares(blocks, stages)
    if counts and sum(counts) != blocks:
        raise InputError(
            f"attn_layer_num_for_pp adds up to {sum(counts)} blocks, but {model} has {blocks}. "
            f"Set it to {','.join(map(str, even))}, or leave it empty."
        )
    return end_to_end(counts or even)


@dataclass(frozen=True)
class Stage:
    number: int
    count: int
    # Groups of two, with this worker's counterpart in the stage before and the one after. The first follows the last.
    before: Group
    after: Group

    @property
    def is_last(self) -> bool:
        return self.number == self.count - 1
