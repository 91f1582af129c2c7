"""Running a stock template's own sampling nodes, with a tiny model and seeded inputs in place of its files."""

import functools
import json
from pathlib import Path

from comfyui_parallel_dit.nodes.workflows.coverage import LOADERS, templates
from comfyui_parallel_dit.nodes.workflows.graph import flatten

from . import loras
from .cases import CASES
from .workflow import Workflow

# By model, a template and the case that stands in for its files and prompts.
RUNS = {
    "MiniMax H3": ("video_minimax_h3_r2v", "minimax_unpruned_references"),
    "LTX-2": ("video_ltx2_5_flf2v", "ltx25_guides"),
    "Z-Image": ("image_z_image_turbo", "z_image"),
    "Wan": ("wan2.1_fun_control", "wan_fun_reference"),
    "Wan VACE": ("video_wan_vace_14B_v2v", "wan_vace"),
    "Qwen-Image": ("image_qwen_image_edit_2511", "qwen_edit_2511"),
    "Krea 2": ("image_krea2_turbo_t2i", "krea2"),
    "Flux.2": ("image_flux2", "flux2_references"),
    "Flux.1": ("flux_kontext_dev_basic", "flux_kontext"),
    "HunyuanVideo": ("video_hunyuan_video_1.5_720p_i2v", "hunyuan_15_i2v"),
    "SD3": ("sd3.5_simple_example", "sd35"),
    "Chroma": ("image_chroma_text_to_image", "chroma"),
    "LTX-Video": ("ltxv_image_to_video", "ltx_video_guides"),
    "CogVideoX": ("utility_void_video_inpainting", "cogvideox"),
}
WITHOUT_A_TEMPLATE = ("Wan Animate", "PixArt", "Qwen-Image 2.1")
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
# The links that are followed. Any other input keeps the value that its widget shows.
FOLLOWED = ("MODEL", "GUIDER", "SAMPLER", "SIGMAS", "NOISE")
WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
STEPS = 2


@functools.cache
def workflows():
    return {entry["name"]: workflow for entry, workflow in templates()}


def every_template():
    """Those for audio, 3D and the paid APIs too."""
    from comfyui_workflow_templates import get_asset_path

    files = sorted(Path(get_asset_path("index", "index.json")).parent.glob("*.json"))
    found = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in files}
    return {name: each for name, each in found.items() if "nodes" in each}


def as_workflow(server, name, case, config):
    """The template's first sampler, and all that leads to it from the loader."""
    nodes, flow = flatten(workflows()[name]), Workflow(server, case, config)

    def widgets(node):
        schema, values = server.request(f"/object_info/{node.kind}")[node.kind]["input"], iter(node.widgets)
        for key, (kind, *options) in (schema["required"] | schema.get("optional", {})).items():
            if isinstance(kind, list) or kind in WIDGETS:
                yield key, next(values, options and options[0].get("default"))
                if options and options[0].get("control_after_generate"):
                    next(values, None)

    @functools.cache
    def build(at, slot):
        node = nodes[at]
        if node.kind in LOADERS:
            return flow.model
        if node.kind == "ComfySwitchNode":
            return build(*node.inputs["on_true" if node.widgets[0] else "on_false"][1])
        if not node.is_active:
            return build(*next(source for kind, source in node.inputs.values() if kind in FOLLOWED))
        inputs = dict(widgets(node))
        for key, (kind, source) in node.inputs.items():
            if kind in FOLLOWED:
                inputs[key] = build(*source)
            elif kind in ("CONDITIONING", "LATENT"):
                inputs[key] = flow.latent if kind == "LATENT" else flow.negative if key == "negative" else flow.positive
        inputs |= {"steps": STEPS} if "steps" in inputs else {}
        if node.kind.startswith("LoraLoader"):
            lora = server.lora_file(loras.lora(CASES[case].model))
            return flow.add("LoraLoaderModelOnly", model=inputs["model"], lora_name=lora, strength_model=0.5)
        return [flow.add(node.kind, **inputs)[0], slot]

    flow.latent = build(next(at for at, node in nodes.items() if node.kind in SAMPLERS and node.is_active), 0)
    return flow
