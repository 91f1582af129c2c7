"""Converting in a running ComfyUI, which reads the installed files' headers and knows its nodes."""

import gguf
import pytest
import torch
from safetensors.torch import save_file

from support.graphs import Graph
from support.quantised import write_gguf

pytestmark = pytest.mark.comfyui


def convert(server, workflow):
    return server.request("/parallel_dit/convert", {"to": "parallel", "workflow": workflow})


def test_the_header_tells_a_unet_from_a_transformer_whatever_their_names(server):
    save_file({"input_blocks.0.0.weight": torch.ones(1)}, server.models / "flux1-really-a-unet.safetensors")
    (server.models / "sd_xl_really_wan.safetensors").hardlink_to(server.models / server.model_file("wan_t2v"))
    graph = Graph()
    for file in ("flux1-really-a-unet.safetensors", "sd_xl_really_wan.safetensors"):
        graph.add("UNETLoader", file)
    unet, wan = convert(server, graph.saved)["models"]
    assert (unet["parallel"], wan["parallel"], wan["reason"]) == (False, True, None)
    assert unet["reason"].startswith("It is a U-Net")


def test_a_gguf_loader_is_swapped_if_its_file_is_installed(server):
    write_gguf("flux_dev", gguf.GGMLQuantizationType.Q8_0, server.models / "converted.gguf")
    graph = Graph()
    for file in ("converted.gguf", "flux1-not-installed.gguf"):
        graph.add("KSampler", model=graph.add("UnetLoaderGGUF", file))
    result = convert(server, graph.as_api())
    assert [(each["node"], each["title"]) for each in result["changed"]] == [
        ("1", "Load Diffusion Model (Parallel DiT)"),
        ("5", "Apply Parallel DiT"),
    ]
