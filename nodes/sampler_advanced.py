from typing import Any

from comfy_api.latest import io

from .bridge import compat
from .bridge.sampling.variations import batched, items_of
from .config import CATEGORY
from .sampler import variations_input


class ParallelDiTSamplerAdvanced(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTSamplerAdvanced",
            display_name="SamplerCustomAdvanced (Parallel DiT)",
            category=CATEGORY,
            description="SamplerCustomAdvanced, with several variations in one batch. Variation i is what that node "
            "gives for the noise's seed + i. Variations and lists of prompts run side by side.",
            inputs=[
                io.Noise.Input("noise", tooltip="Its seed is the first variation's."),
                io.Guider.Input("guider", tooltip="On a model that is usually from the Parallel DiT loader."),
                io.Sampler.Input("sampler", tooltip="The sampling algorithm."),
                io.Sigmas.Input("sigmas", tooltip="The noise at each step."),
                io.Latent.Input("latent_image", tooltip="The latent to start from."),
                variations_input(),
            ],
            outputs=[
                io.Latent.Output(display_name="output", is_output_list=True),
                io.Latent.Output(display_name="denoised_output", is_output_list=True),
            ],
            # So that a list of prompts can be spread over the workers too.
            is_input_list=True,
        )

    @classmethod
    def execute(cls, **lists: list[Any]) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.sampling.custom_samplings import CustomSampling, reseeded
        from .bridge.sampling.samplings import sample_each

        items, counts = items_of(lists)
        samplings = [
            CustomSampling(item | {"noise": reseeded(item["noise"], i, item["latent_image"])})
            for item, count in zip(items, counts, strict=True)
            for i in range(count)
        ]
        results = sample_each(samplings)
        return io.NodeOutput(*(batched([each[output] for each in results], counts) for output in range(2)))
