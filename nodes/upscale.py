from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..dist_backend.planning.config import ParallelConfig
from .bridge import compat
from .config import CATEGORY, Config


class ParallelDiTImageUpscale(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTImageUpscale",
            display_name="Upscale Image using Model (Parallel DiT)",
            category=CATEGORY,
            description="Takes the place of Upscale Image (using Model). Several GPUs share its frames and tiles, "
            "with the same result.",
            inputs=[
                io.UpscaleModel.Input("upscale_model", tooltip="From Load Upscale Model."),
                io.Image.Input("image", tooltip="A picture, a batch, or a video's frames."),
                Config.Input("config", optional=True, tooltip="Which GPUs to use. Without it, the model's GPUs."),
            ],
            outputs=[io.Image.Output()],
        )

    @classmethod
    def execute(cls, upscale_model: Any, image: Tensor, config: ParallelConfig | None = None) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.vae.upscale import upscale

        return io.NodeOutput(upscale(upscale_model, image, config))
