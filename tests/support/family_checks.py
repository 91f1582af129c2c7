"""Puts models to the families' check in a process that has imported ComfyUI: `python -m support.family_checks A B OUT`.

A is the checkout to import, and B the one that it is a changed copy of. The answers are written to OUT.
"""

import importlib
import json
import sys
from pathlib import Path

import torch

from .catalogue import MODELS
from .models import RECORDED, metadata
from .workflow import host_lacks

# Some of what the headers of LTX's real files carry, and ComfyUI ignores.
IGNORED = {"_class_name": "AVTransformer3DModel", "dropout": 0.0, "norm_eps": 1e-6, "qk_norm": "rms_norm"}
# Each is a model, the changes to its config, and any more weights.
VARIANTS = {
    "gated": ("minimax_pruned", {}, ["blocks.0.attn.to_gate_compress.weight"]),
    "gated by config": ("minimax_pruned", {"gate_compress": True}, []),
    "a bank of heads": ("minimax_pruned", {"pdd_steps": 8}, []),
    "not gated": ("minimax_pruned", {"gate_compress": False}, []),
    "another theta": ("flux_dev", {"theta": 500}, []),
    "an unknown key": ("wan_t2v", {"someones_feature": True}, []),
    "a key that is read": ("ltx23", IGNORED | {"use_prompt_adaln_single": False, "zero": 0}, []),
    "a key at its default": ("ltx23", IGNORED | {"use_prompt_adaln_single": True}, []),
    "a key that changes no weight": ("flux_dev", {"ref_index_scale": 3.0}, []),
}


def detected(name):
    """The config that ComfyUI makes of one of `MODELS`, and its weights."""
    import comfy.model_detection
    import comfy.supported_models

    model, layout = MODELS[name], json.loads((RECORDED / f"{name}.json").read_text())
    weights = {key: torch.empty(shape, device="meta") for key, shape in layout.items()}
    if model.narrowed:
        return getattr(comfy.supported_models, model.narrowed)(model.config), weights
    return comfy.model_detection.model_config_from_unet(weights, "", metadata=metadata(model)), weights


def answers(original):
    import comfy.model_management as management
    import comfy.supported_models

    from comfyui_parallel_dit.nodes.bridge.families import verdicts
    from comfyui_parallel_dit.nodes.bridge.families.check import disagreement
    from comfyui_parallel_dit.nodes.bridge.families.configs import FAMILY_OF_CLASS
    from comfyui_parallel_dit.nodes.bridge.families.forward_specs import FORWARD_SPECS

    def variant(name, changes, more):
        config, weights = detected(name)
        config.unet_config |= changes
        return disagreement(config, weights | dict.fromkeys(more, torch.empty(1, 1, device="meta")))

    found = {
        "is proven": verdicts.comfyui_digest(original) in verdicts.PROVEN,
        "classes": [sorted(FAMILY_OF_CLASS), sorted(FORWARD_SPECS)],
    }
    management.interrupt_current_processing()
    try:
        found["cancelled"] = disagreement(*detected("sd35"))
    except management.InterruptProcessingException:
        found["cancelled"] = True

    families = sorted({family for kind, family in FAMILY_OF_CLASS.items() if hasattr(comfy.supported_models, kind)})
    found["forwards"] = verdicts.forward_disagreements(families)
    # As after a restart, in which no check can be started.
    verdicts._VERDICTS.clear()
    sys.executable = str(original / "no such python")
    found["models"] = {name: disagreement(*detected(name)) for name in MODELS if not host_lacks(name)}
    found["variants"] = {name: variant(*each) for name, each in VARIANTS.items()}
    config, weights = detected("flux_dev")
    found["subclass"] = disagreement(type("Flux", (type(config),), {})(config.unet_config), weights)
    found["relative"] = disagreement(comfy.supported_models.LongCatImage(config.unet_config), weights)
    return found


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    importlib.import_module("comfy.cli_args").args.cpu = True
    Path(sys.argv[3]).write_text(json.dumps(answers(Path(sys.argv[2]))))
