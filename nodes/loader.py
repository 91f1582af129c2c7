from typing import Any

from comfy_api.latest import io

from ..dist_backend.planning.config import ParallelConfig
from .bridge import compat
from .bridge.files.listing import diffusion_models, find_diffusion_model
from .bridge.files.replaced_files import LOADED
from .config import CATEGORY, Config


class ParallelDiTLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTLoader",
            display_name="Load Diffusion Model (Parallel DiT)",
            category=CATEGORY,
            description="Takes the place of Load Diffusion Model. "
            "The model runs on several GPUs at once, with the same result.",
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=diffusion_models(),
                    tooltip="As on Load Diffusion Model. Also GGUF, and some diffusers folders.",
                ),
                io.Combo.Input(
                    "weight_dtype",
                    options=["default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"],
                    advanced=True,
                    tooltip="As on Load Diffusion Model. The fp8 choices halve the memory that a 16-bit file takes.",
                ),
                Config.Input("config", optional=True, tooltip="Which GPUs to use, and how. Without it, all of them."),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **others: Any) -> str | None:
        """Runs the node again when the file is replaced."""
        return LOADED.fingerprint(unet_name, find_diffusion_model)

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str, config: ParallelConfig | None = None) -> io.NodeOutput:
        # Checked and imported late, so that a ComfyUI whose internals have moved still starts and says what moved.
        compat.require_supported()
        from .bridge.model.loading import load_model

        return io.NodeOutput(load_model(LOADED.add(find_diffusion_model(unet_name)), config, weight_dtype))
