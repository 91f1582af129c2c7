from typing import Any

import folder_paths
import nodes as comfy_nodes
from comfy_api.latest import io

from ..dist_backend.planning.config import ParallelConfig
from ..dist_backend.weights.files import file_stamp
from .bridge import compat
from .bridge.replaced_files import LOADED
from .config import CATEGORY, Config

_FOLDER = "vae"


class ParallelDiTVAELoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTVAELoader",
            display_name="Load VAE (Parallel DiT)",
            category=CATEGORY,
            description="Takes the place of Load VAE. It encodes and decodes on several GPUs, with no seams.",
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    options=comfy_nodes.VAELoader.INPUT_TYPES()["required"]["vae_name"][0],
                    tooltip="One that cannot be split runs as stock, and the log says so.",
                ),
                Config.Input("config", optional=True, tooltip="Which GPUs to use. Without it, those of the model."),
            ],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, vae_name: str | None = None, **others: Any) -> str | None:
        """Runs the node again when the file is replaced."""
        if not isinstance(vae_name, str):
            return LOADED.fingerprint()
        path = folder_paths.get_full_path(_FOLDER, vae_name)
        return path and file_stamp(path)

    @classmethod
    def execute(cls, vae_name: str, config: ParallelConfig | None = None) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.vae_choice import parallel_vae

        (stock,) = comfy_nodes.VAELoader().load_vae(vae_name)
        path = LOADED.add(folder_paths.get_full_path(_FOLDER, vae_name) or vae_name)
        return io.NodeOutput(parallel_vae(stock, path, [""], config))
