"""A whole sampling on the workers, so that PipeFusion's stages stay full from one step to the next.

The sampler arrives as a table. Row i of `mix` gives the latent for forward i as a sum over the starting latent and
the denoised latents so far, and the last row gives the result. That sum is taken cell by cell, so a patch can start
its next step as soon as its own output is back.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..families.record import Packed
from ..parallel.layout import Layout
from ..protocol.messages import Stepped

# A pass's layout, and a function that waits for its outputs.
Arrival = tuple[Layout, Callable[[], Sequence[Tensor]]]


def run_course(
    job: dict[str, Any],
    patches: int,
    exact: int,
    pack: Callable[[dict[str, Any]], Packed],
    one_pass: Callable[[Packed, int | None, int], Arrival | None],
    on_step: Callable[[Stepped], None],
) -> Tensor:
    """`job` has the fields of `pool.Course`, and `one_pass` gets the number of a call in it.

    Only the first stage's latents mean anything.
    """
    calls, sigmas, latent = job["calls"], job["sigmas"], job["start"]
    history, outputs = [latent], dict[int, Any]()
    awaited: deque[tuple[int, int, Packed, Arrival]] = deque()

    def advance(step: int, previous: Tensor, patch: int | None) -> Tensor:
        """The latent for `step`: right up to the end of `patch`, which is all that the patch reads."""
        unpacks = {}
        while awaited and awaited[0][0] < step and (patch is None or (awaited[0][3][0].patch or 0) <= patch):
            _, number, packed, (layout, arrive) = awaited.popleft()
            outputs[number] = layout.join(arrive()[0], packed.outputs[0], outputs.get(number), everywhere=True)
            unpacks[number] = packed.unpack
        if unpacks:
            denoised = previous.clone()
            for number, unpack in unpacks.items():
                weights = calls[number]["weights"]
                for weight, part in zip(weights, unpack(outputs[number]).chunk(len(weights)), strict=True):
                    denoised.add_(part, alpha=-sigmas[step - 1] * weight)
            history[step:] = [denoised]
        mixed = torch.zeros_like(previous)
        for share, each in zip(job["mix"][step], history, strict=False):
            mixed.add_(each, alpha=share)
        return mixed

    for step in range(len(sigmas)):
        previous = latent
        for patch in [None] if step < exact else range(patches):
            latent = advance(step, previous, patch)
            for number, call in enumerate(calls):
                x = call["inputs"]["x"].clone()
                # Any further channels are conditioning.
                x[:, : latent.shape[1]] = torch.cat([latent] * len(call["weights"]))
                packed = pack(call["inputs"] | {"x": x, "timestep": call["timesteps"][step]})
                if arrival := one_pass(packed, patch, number):
                    awaited.append((step, number, packed, arrival))
        if step:
            on_step(Stepped(step - 1, history[-1]))
    result = advance(len(sigmas), latent, None)
    on_step(Stepped(len(sigmas) - 1, history[-1]))
    return result
