from typing import Any

from comfy_api.latest import io

from .bridge import compat
from .config import CATEGORY


class ParallelDiTCLIPDevice(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTCLIPDevice",
            display_name="CLIP on the Freest GPU (Parallel DiT)",
            category=CATEGORY,
            description="Puts the text encoder on the GPU with the most room, so that a new prompt need not push the "
            "model's weights off the first one.",
            inputs=[io.Clip.Input("clip", tooltip="From a stock loader.")],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def execute(cls, clip: Any) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.encoder.gpus import on_freest_gpu

        return io.NodeOutput(on_freest_gpu(clip))
