from typing import Any

import folder_paths
from comfy_api.latest import io

from ..dist_backend.config import ParallelConfig
from ..dist_backend.errors import InputError
from ..dist_backend.weights.header import file_stamp
from .bridge import host
from .config import CATEGORY, Config

_FOLDER = "diffusion_models"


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
                    options=folder_paths.get_filename_list(_FOLDER),
                    tooltip="A Wan, Flux.1, MiniMax H3 or LTX-2.3 model in fp16, bf16 or fp32.",
                ),
                io.Combo.Input(
                    "weight_dtype",
                    options=["default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"],
                    advanced=True,
                    tooltip="As on Load Diffusion Model. Only default is supported so far.",
                ),
                Config.Input("config", optional=True, tooltip="Which GPUs to use, and how. Without it, all of them."),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **others: Any) -> str | None:
        """Runs the node again when the file is replaced."""
        path = folder_paths.get_full_path(_FOLDER, unet_name) if isinstance(unet_name, str) else None
        return path and file_stamp(path)

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str, config: ParallelConfig | None = None) -> io.NodeOutput:
        if weight_dtype != "default":
            raise InputError(f"Parallel DiT does not support weight_dtype {weight_dtype} yet. Choose default.")
        # Only now, so that a ComfyUI whose internals have moved still starts, and the message names what moved.
        host.require_supported()
        from .bridge.model import load_weightless

        path = folder_paths.get_full_path_or_raise(_FOLDER, unet_name)
        return io.NodeOutput(load_weightless(path, config or ParallelConfig()))
