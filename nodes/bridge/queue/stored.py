"""What has been computed ahead for queued prompts, until their turns come."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...native.calls import Randomness

# Nothing more is computed ahead while this much is stored.
_MOST_BYTES = 2**30
# A node that is run ahead starts from this seed, which shows whether it has set one of its own.
_UNSEEDED = 0x5EED_0F_A11_FEED


@dataclass
class Result:
    """Of one node."""

    prompts: set[str]
    is_sampling: bool = False
    is_wanted: Callable[[], bool] = lambda: True
    outputs: list[list[Any]] | None = None
    # The progress that it reported, with only the last preview.
    progress: list[tuple[Any, ...]] = field(default_factory=list)
    # torch's generators as it left them, if it seeded them.
    randomness: Randomness | None = None

    @contextmanager
    def noting_progress(self) -> Iterator[None]:
        def note(value: int, total: int, preview: Any, **place: Any) -> None:
            management.throw_exception_if_processing_interrupted()
            if not self.is_wanted():
                raise NotRepeatableError
            self.progress[-1:] = [*((*each[:2], None) for each in self.progress[-1:]), (value, total, preview)]

        usual = comfy.utils.PROGRESS_BAR_HOOK, comfy.utils.PROGRESS_BAR_ENABLED
        comfy.utils.PROGRESS_BAR_HOOK, comfy.utils.PROGRESS_BAR_ENABLED = note, False
        try:
            yield
        finally:
            comfy.utils.PROGRESS_BAR_HOOK, comfy.utils.PROGRESS_BAR_ENABLED = usual

    @contextmanager
    def noting_randomness(self) -> Iterator[None]:
        """Raises if the code inside draws from a generator that it has not seeded, as that follows from its turn."""
        torch.manual_seed(_UNSEEDED)
        before = Randomness.read(device := management.get_torch_device())
        yield
        if torch.initial_seed() != _UNSEEDED:
            self.randomness = Randomness.read(device)
        elif Randomness.read(device) != before:
            raise NotRepeatableError

    def replay(self) -> None:
        """Have the effects that running the node would have."""
        for value, total, preview in self.progress if comfy.utils.PROGRESS_BAR_HOOK else ():
            comfy.utils.PROGRESS_BAR_HOOK(value, total, preview)
        if self.randomness:
            now = Randomness.read(device := management.get_torch_device())
            self.randomness._replace(python=now.python, numpy=now.numpy).restore(device)

    @property
    def size(self) -> int:
        leaves = (each for leaf in tree_leaves(self.outputs) for each in getattr(leaf, "tensors", [leaf]))
        return sum(each.nbytes for each in leaves if isinstance(each, Tensor))


class NotRepeatableError(Exception):
    """The node might give something else when its turn comes, or will never have one."""


class StoredResults:
    def __init__(self) -> None:
        # By the node's class and inputs.
        self.by_key: dict[Hashable, Result] = {}

    @property
    def is_full(self) -> bool:
        return sum(each.size for each in self.by_key.values()) >= _MOST_BYTES

    def has_any_for(self, prompt_id: str) -> bool:
        return any(prompt_id in each.prompts for each in self.by_key.values())

    def keep_for(self, prompt_ids: Collection[str]) -> None:
        self.by_key = {key: each for key, each in self.by_key.items() if not each.prompts.isdisjoint(prompt_ids)}
