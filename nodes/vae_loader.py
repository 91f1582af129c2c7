from typing import Any

import folder_paths
import nodes as comfy_nodes
from comfy_api.latest import io

from ..dist_backend.planning.config import ParallelConfig
from .bridge import compat
from .bridge.files.replaced_files import LOADED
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
                    tooltip="The VAE's file. A VAE that cannot be split runs on one device, and the log says so.",
                ),
                Config.Input("config", optional=True, tooltip="Which GPUs to use. Without it, the model's GPUs."),
            ],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, vae_name: str | None = None, **others: Any) -> str | None:
        """Runs the node again when the file is replaced."""
        return LOADED.fingerprint(vae_name, lambda name: folder_paths.get_full_path(_FOLDER, name))

    @classmethod
    def execute(cls, vae_name: str, config: ParallelConfig | None = None) -> io.NodeOutput:
        compat.require_supported()
        from .bridge.vae.choice import parallel_vae

        (stock,) = comfy_nodes.VAELoader().load_vae(vae_name)
        path = LOADED.add(folder_paths.get_full_path(_FOLDER, vae_name) or vae_name)
        return io.NodeOutput(parallel_vae(stock, path, [""], config))
