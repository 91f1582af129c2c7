"""ComfyUI's loader builds these VAEs only at their full size, of 0.2 to 2.6 billion weights. Here they are narrow."""

import functools

from support.virtual_gpu.activate import AfterImport

# By module and class, the arguments to replace.
SIZES = {
    "comfy.ldm.wan.vae2_2": {"WanVAE": lambda given: {"dim": 16, "dec_dim": 32}},
    "comfy.ldm.minimax.vae": {
        "ViT3DDecoder": lambda given: {"num_layers": 2, "heads": 2},
        "MiniMaxH3VideoVAE": lambda given: {"ch": 32, "ch_mult": (1,) * 6, "tile_size": 64, "tile_overlap_min": 16},
    },
    "comfy.ldm.cogvideo.vae": {
        "AutoencoderKLCogVideoX": lambda given: {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1}
    },
    "comfy.ldm.hunyuan_video.vae_refiner": {
        name: lambda given: {"block_out_channels": [8, 16, 32, 64, 64], "num_res_blocks": 1}
        for name in ("Encoder", "Decoder")
    },
    "comfy.ldm.models.autoencoder": {
        "AutoencoderKL": lambda given: (
            {"ddconfig": given["ddconfig"] | {"ch": 32, "num_res_blocks": 1}} if "conv3d" in given["ddconfig"] else {}
        )
    },
}


def _narrow(module):
    for name, sizes in SIZES[module.__name__].items():
        kind = getattr(module, name)

        @functools.wraps(kind.__init__)
        def init(self, *args, _real=kind.__init__, _sizes=sizes, **given):
            _real(self, *args, **given | _sizes(given))

        kind.__init__ = init


def install():
    for name in SIZES:
        AfterImport(name, _narrow)
