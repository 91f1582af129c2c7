import itertools
from typing import Any

import comfy.samplers
import torch
from comfy_api.latest import io

from .bridge import compat
from .config import CATEGORY

_SEEDS = 2**64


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
                    max=_SEEDS - 1,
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
                io.Int.Input(
                    "variations", default=1, min=1, max=4096, optional=True, tooltip="How many seeds to sample."
                ),
            ],
            outputs=[io.Latent.Output(is_output_list=True)],
            # So that a list of prompts can be spread over the workers too.
            is_input_list=True,
        )

    @classmethod
    def execute(cls, **lists: list[Any]) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.samplings import sample_each

        # As ComfyUI does with lists, a shorter one repeats its last item.
        length = max(map(len, lists.values())) if all(lists.values()) else 0
        items = [{name: each[min(at, len(each) - 1)] for name, each in lists.items()} for at in range(length)]
        counts = [item.pop("variations", 1) for item in items]
        pairs = zip(items, counts, strict=True)
        samplings = [item | {"seed": (item["seed"] + i) % _SEEDS} for item, count in pairs for i in range(count)]
        results = iter(sample_each(samplings))
        return io.NodeOutput([_batched(list(itertools.islice(results, count))) for count in counts])


def _batched(results: list[dict[str, Any]]) -> dict[str, Any]:
    latent, samples = results[0], [result["samples"] for result in results]
    if samples[0].is_nested:
        streams = zip(*(each.unbind() for each in samples), strict=True)
        latent["samples"] = type(samples[0])([torch.cat(stream) for stream in streams])
    else:
        latent["samples"] = torch.cat(samples)
    if "batch_index" in latent:
        latent["batch_index"] = list(latent["batch_index"]) * len(results)
    return latent
