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
            description="LOSSY: faster attention, by DiTFastAttn. Where a calibration finds that it changes little, "
            "attention is limited to a window, or reused from the last step or the positive prompt. "
            "The first run calibrates, which takes n_calib extra samplings.",
            inputs=[
                io.Model.Input("model", tooltip="From a Parallel DiT loader, or Apply Parallel DiT."),
                io.Int.Input(
                    "n_calib",
                    default=FastAttention.n_calib,
                    min=1,
                    max=MAX_STEPS,
                    optional=True,
                    tooltip="How many times the calibration samples this workflow exactly, each with different noise.",
                ),
                io.Float.Input(
                    "threshold",
                    default=FastAttention.threshold,
                    min=0,
                    max=10,
                    step=0.01,
                    optional=True,
                    tooltip="The relative error allowed in the last layer's attention. Earlier layers get less. "
                    "0 is exact. Changing it needs no new calibration.",
                ),
                io.Int.Input(
                    "window_size",
                    default=FastAttention.window_size,
                    min=1,
                    max=MAX_STEPS,
                    optional=True,
                    tooltip="In windowed attention, each token attends to at least this many nearby tokens.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.sampling.approximations import with_fast_attention

        return io.NodeOutput(with_fast_attention(model, FastAttention(**settings)))
