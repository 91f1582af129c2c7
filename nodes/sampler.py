from typing import Any

import comfy.samplers
from comfy_api.latest import io

from .bridge import compat
from .bridge.sampling.variations import MOST_VARIATIONS, SEEDS, batched, items_of
from .config import CATEGORY


def variations_input() -> io.Int.Input:
    return io.Int.Input(
        "variations", default=1, min=1, max=MOST_VARIATIONS, optional=True, tooltip="How many seeds to sample."
    )


class ParallelDiTSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        stock = comfy.samplers.KSampler
        return io.Schema(
            node_id="ParallelDiTSampler",
            display_name="KSampler (Parallel DiT)",
            category=CATEGORY,
            description="KSampler, with several variations in one batch. "
            "Variation i is what KSampler gives for seed + i. Variations and lists of prompts run side by side.",
            inputs=[
                io.Model.Input("model", tooltip="Usually from the Parallel DiT loader."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=SEEDS - 1,
                    control_after_generate=True,
                    tooltip="The first variation's seed.",
                ),
                io.Int.Input("steps", default=20, min=1, max=10000, tooltip="How many denoising steps to take."),
                io.Float.Input(
                    "cfg",
                    default=8.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    round=0.01,
                    tooltip="How strongly to follow the prompt.",
                ),
                io.Combo.Input("sampler_name", options=stock.SAMPLERS, tooltip="The sampling algorithm."),
                io.Combo.Input("scheduler", options=stock.SCHEDULERS, tooltip="How the noise falls from step to step."),
                io.Conditioning.Input("positive", tooltip="What to show."),
                io.Conditioning.Input("negative", tooltip="What to avoid."),
                io.Latent.Input("latent_image", tooltip="The latent to start from."),
                io.Float.Input(
                    "denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip="Below 1, some of the latent is kept."
                ),
                variations_input(),
            ],
            outputs=[io.Latent.Output(is_output_list=True)],
            # So that a list of prompts can be spread over the workers too.
            is_input_list=True,
        )

    @classmethod
    def execute(cls, **lists: list[Any]) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.sampling.samplings import KSampling, sample_each

        items, counts = items_of(lists)
        pairs = zip(items, counts, strict=True)
        seeded = [item | {"seed": (item["seed"] + i) % SEEDS} for item, count in pairs for i in range(count)]
        return io.NodeOutput(batched(sample_each(list(map(KSampling, seeded))), counts))
