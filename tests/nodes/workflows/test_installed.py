"""Converting in a running ComfyUI, which reads the installed files' headers and knows its nodes."""

import gguf
import pytest

from support.graphs import Graph
from support.quantised import write_gguf

pytestmark = pytest.mark.comfyui


def convert(server, workflow):
    return server.request("/parallel_dit/convert", {"to": "parallel", "workflow": workflow})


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
