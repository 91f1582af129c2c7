"""Train the model of `parallel-dit demo` on generated drawings of a house.

    python scripts/train_demo.py dist_backend/demo/house

Needs the pack installed (`pip install -e .`) and torch 2.9 or later, for its Muon optimiser.
"""

import argparse
import random
import time

import numpy as np
import torch
from diffusers import WanTransformer3DModel
from PIL import Image, ImageDraw

from comfyui_parallel_dit.dist_backend.demo import scene

HEADS = 4
BATCH = 16
SUPERSAMPLE = 4
WALL_COLOURS = {"red": (205, 60, 50), "yellow": (245, 205, 90), "blue": (50, 85, 190), "white": (245, 245, 240)}
# Sky, grass, sun or moon, window.
PALETTES = {
    "day": ((135, 200, 245), (95, 175, 75), (255, 225, 50), (190, 230, 250)),
    "sunset": ((250, 160, 105), (90, 125, 55), (230, 70, 40), (90, 60, 110)),
    "night": ((20, 25, 70), (25, 65, 45), (240, 240, 220), (255, 220, 80)),
}


def draw(rng: random.Random, time_of_day: str, wall: str, side: str) -> torch.Tensor:
    """A house on the given side, a tree on the other, and the sun or moon; the rest is random."""
    sky, grass, sun, window = PALETTES[time_of_day]
    size = scene.PIXELS * SUPERSAMPLE
    picture = Image.new("RGB", (size, size), sky)
    pen = ImageDraw.Draw(picture)

    def at(*fractions: float) -> list[float]:
        return [fraction * size for fraction in fractions]

    pen.rectangle(at(0, 0.75, 1, 1), grass)
    x, y = rng.uniform(0.62, 0.86), rng.uniform(0.13, 0.19)
    pen.ellipse(at(x - 0.09, y - 0.09, x + 0.09, y + 0.09), sun)
    x, y = rng.uniform(0.78, 0.85), rng.uniform(0.5, 0.58)
    pen.rectangle(at(x - 0.03, y, x + 0.03, 0.86), (105, 70, 40))
    pen.ellipse(at(x - 0.13, y - 0.14, x + 0.13, y + 0.14), (30, 115, 55))
    x, y = rng.uniform(0.28, 0.36), rng.uniform(0.48, 0.56)
    pen.rectangle(at(x - 0.22, y, x + 0.22, 0.875), WALL_COLOURS[wall])
    pen.polygon(at(x - 0.28, y, x, y - 0.26, x + 0.28, y), (120, 50, 40))
    pen.rectangle(at(x - 0.16, 0.66, x - 0.04, 0.875), (75, 45, 30))
    pen.rectangle(at(x + 0.03, y + 0.08, x + 0.16, y + 0.21), window)
    pixels = torch.from_numpy(np.array(picture.reduce(SUPERSAMPLE))).permute(2, 0, 1) / 255
    return pixels.flip(-1) if side == "right" else pixels


def examples(rng: random.Random) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch of latents and prompts. One prompt in ten is blank, so that CFG works."""
    prompts = [[rng.choice(words) for words in (scene.TIMES, scene.WALLS, scene.SIDES)] for _ in range(BATCH)]
    pictures = torch.stack([draw(rng, *prompt) for prompt in prompts])
    text = [scene.encode_prompt(scene.NO_PROMPT if rng.random() < 0.1 else prompt) for prompt in prompts]
    return scene.to_latent(pictures), torch.stack(text)


def train(steps: int) -> WanTransformer3DModel:
    torch.manual_seed(0)
    rng = random.Random(0)
    channels = scene.LATENT_SHAPE[0]
    model = WanTransformer3DModel(
        num_attention_heads=HEADS,
        attention_head_dim=32,
        in_channels=channels + scene.POSITION_CHANNELS,
        out_channels=channels,
        text_dim=len(scene.WORDS),
        ffn_dim=384,
        num_layers=6,
    )
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimisers = [
        torch.optim.Muon(matrices, lr=3e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=2e-3, betas=(0.9, 0.95), weight_decay=0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 50, 1, 2 * (1 - step / steps)))
        for optimiser in optimisers
    ]
    started = time.monotonic()
    for step in range(steps):
        clean, text = examples(rng)
        noise = torch.randn_like(clean)
        # The layout is settled at high noise, so most examples are drawn there.
        sigma = torch.sigmoid(torch.randn(BATCH) * 1.4 + 0.7)
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1))
        with torch.autocast("cpu", torch.bfloat16):
            velocity = model(scene.with_positions(noisy), sigma * 1000, text).sample
        loss = (velocity.float() - (noise - clean)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        if step % 50 == 0:
            print(f"step {step}/{steps}  loss {loss.item():.4f}  {time.monotonic() - started:.0f} s", flush=True)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the model of `parallel-dit demo`.")
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=2500)
    arguments = parser.parse_args()
    torch.nn.Module.to(train(arguments.steps), torch.float16).save_pretrained(arguments.output)
