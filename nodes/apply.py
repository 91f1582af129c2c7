from typing import Any

from comfy_api.latest import io

from ..dist_backend.planning.config import ParallelConfig
from .bridge import compat
from .config import CATEGORY, Config


class ParallelDiTApply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTApply",
            display_name="Apply Parallel DiT",
            category=CATEGORY,
            description="Runs the MODEL of any loader on several GPUs at once, with the same result. "
            "Our own loaders use less memory, so prefer them where they can load the file.",
            inputs=[
                io.Model.Input(
                    "model", tooltip="From any loader. LoRAs and patches may come before or after this node."
                ),
                Config.Input("config", optional=True, tooltip="Which GPUs to use, and how. Without it, all of them."),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, config: ParallelConfig | None = None) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.model.loading import apply

        return io.NodeOutput(apply(model, config))
