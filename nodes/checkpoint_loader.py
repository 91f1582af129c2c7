import functools
from typing import Any

import folder_paths
from comfy_api.latest import io

from ..dist_backend.planning.config import ParallelConfig
from .bridge import compat
from .bridge.files.replaced_files import LOADED
from .config import CATEGORY, Config

_FOLDER = "checkpoints"


class ParallelDiTCheckpointLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ParallelDiTCheckpointLoader",
            display_name="Load Checkpoint (Parallel DiT)",
            category=CATEGORY,
            description="Takes the place of Load Checkpoint. The model and the VAE run on several GPUs at once, "
            "and the text encoder loads as it always does.",
            inputs=[
                io.Combo.Input(
                    "ckpt_name",
                    options=folder_paths.get_filename_list(_FOLDER),
                    tooltip="Any file that Load Checkpoint takes.",
                ),
                Config.Input("config", optional=True, tooltip="Which GPUs to use, and how. Without it, all of them."),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str | None = None, **others: Any) -> str | None:
        """Runs the node again when the file is replaced."""
        return LOADED.fingerprint(ckpt_name, lambda name: folder_paths.get_full_path(_FOLDER, name))

    @classmethod
    def execute(cls, ckpt_name: str, config: ParallelConfig | None = None) -> io.NodeOutput:
        compat.require_supported()
        import comfy.sd

        from .bridge.model.loading import as_pickled, load_model
        from .bridge.vae.choice import parallel_vae
        from .workflows.forecast import is_pickled

        path = LOADED.add(folder_paths.get_full_path_or_raise(_FOLDER, ckpt_name))
        embeddings = folder_paths.get_folder_paths("embeddings")
        load = functools.partial(comfy.sd.load_checkpoint_guess_config, path, embedding_directory=embeddings)
        if is_pickled(path):
            model, clip, vae, _ = load()
            return io.NodeOutput(as_pickled(model, config), clip, vae)
        # The model comes first, so that a bad file is named before ComfyUI opens it.
        model = load_model(path, config, is_checkpoint=True)
        # ComfyUI maps the file, and reads only the parts that it is asked for.
        _, clip, vae, _ = load(output_model=False)
        vae = vae and parallel_vae(vae, path, model.model.model_config.vae_key_prefix, config)
        return io.NodeOutput(model, clip, vae)
