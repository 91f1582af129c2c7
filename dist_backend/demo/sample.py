"""Sampling the demo model on a pool."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..pipelines.folder_model import FolderModel
from ..planning.approximations import Approximations
from ..planning.plan import Plan
from ..pool.engine_session import Shortcuts
from . import scene

WEIGHTS = Path(__file__).with_name("house")
PROMPTS = (
    ("day", "red", "left"),
    ("sunset", "white", "right"),
    ("night", "yellow", "left"),
    ("day", "blue", "right"),
)
_CFG = 1.5
_SHIFT = 3.0


def sample(
    model: FolderModel,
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
    text = torch.stack([scene.encode_prompt(words) for words in (*prompts, *[scene.NO_PROMPT] * len(prompts))])
    latent = torch.randn(len(prompts), *scene.LATENT_SHAPE, generator=torch.Generator().manual_seed(seed))
    even = torch.linspace(1, 0, steps + 1)
    sigmas = _SHIFT * even / (1 + (_SHIFT - 1) * even)
    for step, (sigma, change) in enumerate(zip(sigmas, sigmas.diff(), strict=False)):
        inputs = {
            "hidden_states": scene.with_positions(torch.cat([latent, latent])),
            "timestep": (sigma * 1000).expand(len(text)),
            "encoder_hidden_states": text,
        }
        velocity = model.call(plan, inputs, Shortcuts("prompts", step, approximations(step)))
        if sums is not None and model.client.measured is not None:
            sums[step] = sums.get(step, 0) + model.client.measured
        wanted, plain = velocity.chunk(2)
        latent = latent + change * torch.lerp(plain, wanted, _CFG)
        on_step()
    model.end_run()
    return scene.to_pictures(latent)
