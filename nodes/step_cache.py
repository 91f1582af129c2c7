from typing import Any

from comfy_api.latest import io

from ..dist_backend.planning.approximations import STEP_CACHES, StepCache
from ..dist_backend.utils.limits import MAX_STEPS
from .bridge import compat
from .config import CATEGORY


def _percent(name: str, tooltip: str) -> io.Float.Input:
    default = getattr(StepCache, name)
    return io.Float.Input(name, default=default, min=0, max=1, step=0.01, optional=True, tooltip=tooltip)


def _every(name: str, what: str) -> io.Int.Input:
    tooltip = f"attention_broadcast: {what} is computed once every this many steps, and reused between."
    default = getattr(StepCache, name)
    return io.Int.Input(name, default=default, min=1, max=MAX_STEPS, optional=True, advanced=True, tooltip=tooltip)


class ParallelDiTStepCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTStepCache",
            display_name="Step Cache (Parallel DiT)",
            category=CATEGORY,
            description="LOSSY: saves time by reusing earlier steps' work. The workers skip what a single GPU would.",
            inputs=[
                io.Model.Input("model", tooltip="From a Parallel DiT loader, or Apply Parallel DiT."),
                io.Float.Input(
                    "threshold",
                    default=StepCache.threshold,
                    min=0,
                    max=10,
                    step=0.01,
                    optional=True,
                    tooltip="first_block: the other blocks are skipped while the first block's effect has changed by "
                    "less than this fraction. 0 is exact, and higher is faster.",
                ),
                io.Combo.Input(
                    "method",
                    options=list(STEP_CACHES),
                    default=StepCache.method,
                    optional=True,
                    tooltip="first_block skips steps that change little. "
                    "attention_broadcast (PAB) reuses each attention's output for a fixed number of steps.",
                ),
                _percent("start_percent", "The fraction of the steps that run exactly before the cache starts."),
                _percent("end_percent", "The cache stops after this fraction of the steps, and the rest run exactly."),
                _every("self_attention_every", "self-attention"),
                _every("cross_attention_every", "attention to the prompt, or between video and audio,"),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.sampling.approximations import with_step_cache

        return io.NodeOutput(with_step_cache(model, StepCache(**settings)))
