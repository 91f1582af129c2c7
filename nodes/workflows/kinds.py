"""The kinds of nodes that a conversion swaps, adds and connects."""

PARALLEL = {
    "UNETLoader": "ParallelDiTLoader",
    "CheckpointLoaderSimple": "ParallelDiTCheckpointLoader",
    "VAELoader": "ParallelDiTVAELoader",
    "ImageUpscaleWithModel": "ParallelDiTImageUpscale",
}
# Those that are swapped only if a model runs on the workers, and our counterparts of them.
HELPERS = ("VAELoader", "ImageUpscaleWithModel")
OUR_HELPERS = tuple(PARALLEL[each] for each in HELPERS)
STOCK = {ours: stock for stock, ours in PARALLEL.items()}
LOADER, APPLY, CONFIG = "ParallelDiTLoader", "ParallelDiTApply", "ParallelDiTConfig"
CONFIG_TYPE = "PARALLEL_DIT_CONFIG"
# What the editor calls a node that has no title of its own.
TITLES = {
    "UNETLoader": "Load Diffusion Model",
    "CheckpointLoaderSimple": "Load Checkpoint",
    "VAELoader": "Load VAE",
    LOADER: "Load Diffusion Model (Parallel DiT)",
    "ParallelDiTCheckpointLoader": "Load Checkpoint (Parallel DiT)",
    "ParallelDiTVAELoader": "Load VAE (Parallel DiT)",
    "ImageUpscaleWithModel": "Upscale Image (using Model)",
    "ParallelDiTImageUpscale": "Upscale Image using Model (Parallel DiT)",
    APPLY: "Apply Parallel DiT",
    CONFIG: "Parallel DiT Config",
}
# Where a saved node keeps what it was, if it was another pack's loader.
FORMER = "parallel_dit_former"
