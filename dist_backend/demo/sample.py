"""Sampling the demo model on a pool."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..planning.approximations import Approximations
from ..planning.plan import Plan
from ..pool import Job, ModelSpec, Pool
from . import scene

WEIGHTS = Path(__file__).with_name("house.safetensors")
PROMPTS = (
    ("day", "red", "left"),
    ("sunset", "white", "right"),
    ("night", "yellow", "left"),
    ("day", "blue", "right"),
)
_CFG = 1.5
_SHIFT = 3.0


def sample(
    pool: Pool,
    plan: Plan,
    seed: int,
    steps: int,
    prompts: Sequence[Sequence[str]] = PROMPTS,
    on_step: Callable[[], object] = lambda: None,
    approximations: Callable[[int], Approximations | None] = lambda step: None,
    sums: dict[int, torch.Tensor] | None = None,
) -> torch.Tensor:
    """One `[3, height, width]` picture in 0..1 for each prompt, by Euler steps with CFG.

    With `sums`, what each step measures for a calibration is added to them.
    """
    model = ModelSpec.of(WEIGHTS)
    text = torch.stack([scene.encode_prompt(words) for words in (*prompts, *[scene.NO_PROMPT] * len(prompts))])
    latent = torch.randn(len(prompts), *scene.LATENT_SHAPE, generator=torch.Generator().manual_seed(seed))
    even = torch.linspace(1, 0, steps + 1)
    sigmas = _SHIFT * even / (1 + (_SHIFT - 1) * even)
    for step, (sigma, change) in enumerate(zip(sigmas, sigmas.diff(), strict=False)):
        inputs = {"x": scene.with_positions(torch.cat([latent, latent])), "timestep": (sigma * 1000).expand(len(text))}
        job = Job(inputs, {"context": text}, "prompts", step, approximations(step))
        if sums is None:
            (velocity,) = pool.call_each(model, plan, [job])
        else:
            velocity, measured = pool.measure(model, plan, job)
            sums[step] = sums.get(step, 0) + measured
        wanted, plain = velocity.chunk(2)
        latent = latent + change * torch.lerp(plain, wanted, _CFG)
        on_step()
    pool.rest()
    return scene.to_pictures(latent)
