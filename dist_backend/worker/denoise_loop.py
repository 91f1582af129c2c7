"""A whole sampling on the workers, so that PipeFusion's stages stay full from one step to the next.

The sampler arrives as a table. Row i of `mix` gives the latent for forward i as a sum over the starting latent and
the denoised latents so far, and the last row gives the result. That sum is taken cell by cell, so a chunk can start
its next step as soon as its own output is back.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..models.families.record import ModelInputs
from ..parallel.layout import Layout
from ..protocol.messages import Loop, Stepped

# A pass's layout, and a function that waits for its outputs.
PendingOutputs = tuple[Layout, Callable[[], Sequence[Tensor]]]


def run_loop(
    loop: Loop,
    chunks: int,
    exact: int,
    pack: Callable[[dict[str, Any]], ModelInputs],
    one_pass: Callable[[ModelInputs, int | None, int, bool], PendingOutputs | None],
    on_step: Callable[[Stepped], None],
) -> Tensor:
    """Run the loop. Only the first stage's result is valid.

    `one_pass` gets the inputs, a chunk, a call's index, and whether this is the last step.
    """
    calls, sigmas, latent = loop.calls, loop.sigmas, loop.start
    history, outputs = [latent], dict[int, Any]()
    awaited: deque[tuple[int, int, ModelInputs, PendingOutputs]] = deque()

    def advance(step: int, previous: Tensor, chunk: int | None) -> Tensor:
        """The latent for `step`. It is correct up to the end of `chunk`, which is all that the chunk reads."""
        unpacks = {}
        while awaited and awaited[0][0] < step and (chunk is None or (awaited[0][3][0].chunk or 0) <= chunk):
            _, number, packed, (layout, arrive) = awaited.popleft()
            outputs[number] = layout.join(arrive()[0], packed.outputs[0], outputs.get(number), everywhere=True)
            unpacks[number] = packed.unpack
        if unpacks:
            denoised = previous.clone()
            for number, unpack in unpacks.items():
                weights = calls[number].weights
                for weight, part in zip(weights, unpack(outputs[number]).chunk(len(weights)), strict=True):
                    denoised.add_(part, alpha=-sigmas[step - 1] * weight)
            history[step:] = [denoised]
        mixed = torch.zeros_like(previous)
        for share, each in zip(loop.mix[step], history, strict=False):
            mixed.add_(each, alpha=share)
        return mixed

    for step in range(len(sigmas)):
        previous = latent
        for chunk in [None] if step < exact else range(chunks):
            latent = advance(step, previous, chunk)
            for number, call in enumerate(calls):
                x = cast(Tensor, call.inputs["x"]).clone()
                # Any further channels are conditioning.
                x[:, : latent.shape[1]] = torch.cat([latent] * len(call.weights))
                packed = pack({**call.inputs, "x": x, "timestep": call.timesteps[step]})
                if pending := one_pass(packed, chunk, number, step == len(sigmas) - 1):
                    awaited.append((step, number, packed, pending))
        if step:
            on_step(Stepped(step - 1, history[-1]))
    result = advance(len(sigmas), latent, None)
    on_step(Stepped(len(sigmas) - 1, history[-1]))
    return result
