"""Stock nodes that reach inside the model, added to a workflow."""

import json

from safetensors.torch import save_file

from . import vaes
from .models import weight

ALWAYS = {"start_percent": 0.0, "end_percent": 1.0}
SKIP = {"double_layers": "0", "single_layers": "1", **ALWAYS}
NAG = {"nag_scale": 5.0, "nag_alpha": 0.5, "nag_tau": 1.5}
ROPE = {"scale_x": 1.5, "shift_x": 2.0, "scale_y": 0.5, "shift_y": -1.0, "scale_t": 3.0, "shift_t": 1.0}


def picture(flow):
    """A red patch on grey, of another size than the latent's."""
    red = flow.add("EmptyImage", width=56, height=40, batch_size=1, color=0xE04010)
    return flow.add("ImagePadForOutpaint", image=red, left=0, top=8, right=48, bottom=16, feathering=0)


def control(flow, network):
    links = {"positive": flow.positive, "negative": flow.negative, "control_net": network, "image": picture(flow)}
    node, _ = flow.add("ControlNetApplyAdvanced", **links, strength=0.7, **ALWAYS)
    flow.positive, flow.negative = [node, 0], [node, 1]


def residuals(flow, model):
    kind, width = ("output", 192) if model == "SD3" else ("input", 256)
    if model == "Flux.2":
        # Its tokens are single cells, so this covers only the first of them.
        kind = "output"
    control(flow, flow.add("TestResiduals", kind=kind, width=width))


def skip(flow, model):
    layers = SKIP | ({"double_layers": "1, 2"} if model == "Wan VACE" else {})
    flow.patch("SkipLayerGuidanceDiT", **layers, scale=3.0, rescaling_scale=0.0)


NODES = {
    "SkipLayerGuidanceDiT": skip,
    "NAGuidance": lambda flow, model: flow.patch("NAGuidance", **NAG),
    "ScaleROPE": lambda flow, model: flow.patch("ScaleROPE", **ROPE),
    "ControlNet": residuals,
}


def loader(flow, kind, config, names=lambda tensors: tensors):
    """The outputs are a MODEL_PATCH and a CONTROL_NET."""
    server, config = flow.server, json.dumps(config)
    path = server.folder / "models" / "model_patches" / f"{kind}_{len(config)}.safetensors"
    if not path.exists():
        layout = server.ask("TestControlLayout", kind=kind, config=config)
        save_file(names({name: weight(f"{config} {name}", shape) for name, shape in layout.items()}), path)
    return flow.add("TestControlLoader", kind=kind, config=config, file=path.name)[0]


def model_patch(flow, patch, vae):
    vae = flow.add("VAELoader", vae_name=vaes.write(flow.server, vae))
    flow.patch("QwenImageDiffsynthControlnet", model_patch=[patch, 0], vae=vae, image=picture(flow), strength=0.8)


_SKIP, _NAG, _ROPE, _CONTROL = NODES
# Those of `NODES` that reach inside each model of `CONFORMANCE`.
NODES_OF = {
    **dict.fromkeys(("Flux.1", "Flux.2"), (_SKIP, _CONTROL, _NAG, _ROPE)),
    **dict.fromkeys(("LTX-2", "LTX-Video", "MiniMax H3", "Qwen-Image 2.1"), (_SKIP,)),
    **dict.fromkeys(("Qwen-Image", "SD3"), (_SKIP, _CONTROL)),
    **dict.fromkeys(("Wan", "Wan VACE", "Wan Animate"), (_SKIP, _ROPE)),
    "Chroma": (_SKIP, _CONTROL, _NAG),
    "HunyuanVideo": (_SKIP, _NAG),
    "Krea 2": (_NAG,),
    "Z-Image": (_ROPE,),
}
