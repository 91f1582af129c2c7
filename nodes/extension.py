"""What ComfyUI loads: the list of nodes, and the routes."""

from comfy_api.latest import ComfyExtension, io

from .apply import ParallelDiTApply
from .bridge import compat, devices
from .bridge.encoder.encoding import take_over_encoding
from .bridge.queue.execution_hooks import take_over_execution
from .bridge.routes import handlers
from .checkpoint_loader import ParallelDiTCheckpointLoader
from .clip_device import ParallelDiTCLIPDevice
from .config import ParallelDiTConfig
from .fast_attention import ParallelDiTFastAttention
from .loader import ParallelDiTLoader
from .native.mirror import baseline
from .sampler import ParallelDiTSampler
from .sampler_advanced import ParallelDiTSamplerAdvanced
from .step_cache import ParallelDiTStepCache
from .upscale import ParallelDiTImageUpscale
from .vae_loader import ParallelDiTVAELoader


class ParallelDiTExtension(ComfyExtension):
    async def on_load(self) -> None:
        compat.warn_if_unsupported()
        devices.show_workers_the_hidden_gpus()
        handlers.register()
        take_over_encoding()
        take_over_execution()
        baseline.record()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            ParallelDiTConfig,
            ParallelDiTLoader,
            ParallelDiTCheckpointLoader,
            ParallelDiTVAELoader,
            ParallelDiTSampler,
            ParallelDiTStepCache,
            ParallelDiTFastAttention,
            ParallelDiTApply,
            ParallelDiTSamplerAdvanced,
            ParallelDiTImageUpscale,
            ParallelDiTCLIPDevice,
        ]
