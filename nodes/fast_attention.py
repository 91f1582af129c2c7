from typing import Any

from comfy_api.latest import io

from ..dist_backend.planning.approximations import FastAttention
from ..dist_backend.utils.limits import MAX_STEPS
from .bridge import compat
from .config import CATEGORY


class ParallelDiTFastAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTFastAttention",
            display_name="Fast Attention (Parallel DiT)",
            category=CATEGORY,
            description="LOSSY: DiTFastAttn. Attends in a window, or reuses the last step's or the prompt's attention, "
            "where a calibration found that it changes little. The first run samples n_calib more times.",
            inputs=[
                io.Model.Input("model", tooltip="From a Parallel DiT loader."),
                io.Int.Input(
                    "n_calib",
                    default=FastAttention.n_calib,
                    min=1,
                    max=MAX_STEPS,
                    optional=True,
                    tooltip="Exact samplings of this workflow, with other noise, that the calibration is made from.",
                ),
                io.Float.Input(
                    "threshold",
                    default=FastAttention.threshold,
                    min=0,
                    max=10,
                    step=0.01,
                    optional=True,
                    tooltip="The share by which the last layer's attention may be wrong. Earlier layers get less. "
                    "0 is exact. Changing it needs no new calibration.",
                ),
                io.Int.Input(
                    "window_size",
                    default=FastAttention.window_size,
                    min=1,
                    max=MAX_STEPS,
                    optional=True,
                    tooltip="A token attends to at least this many around it.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.approximations import with_fast_attention

        return io.NodeOutput(with_fast_attention(model, FastAttention(**settings)))
