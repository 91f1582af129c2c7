"""Reading the workflow from the pictures and videos that ComfyUI's own nodes save."""

import pytest

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.nodes.workflows.files import read_workflow
from support.graphs import FLUX, Graph

pytestmark = pytest.mark.comfyui

PICTURES, VIDEO = {"images": ["1", 0]}, {"video": ["2", 0]}
SAVERS = {
    "png": ("SaveImage", PICTURES),
    "animated png": ("SaveAnimatedPNG", PICTURES | {"fps": 1, "compress_level": 1}),
    "webp": ("SaveAnimatedWEBP", PICTURES | {"fps": 1, "lossless": True, "quality": 1, "method": "fastest"}),
    "webm": ("SaveWEBM", PICTURES | {"fps": 1, "codec": "vp9", "crf": 32}),
    "mp4": ("SaveVideo", VIDEO | {"format": "mp4", "format.codec": "h264", "codec": "h264"}),
}


@pytest.mark.parametrize("from_editor", [True, False], ids=["editor", "API"])
@pytest.mark.parametrize("saver", SAVERS)
def test_a_saved_file_gives_the_workflow_that_was_queued(server, saver, from_editor):
    (kind, inputs), graph, name = SAVERS[saver], Graph(), server.new_name()
    graph.add("KSampler", model=graph.add("UNETLoader", FLUX, title='Modèle: 模型 "1"; a=b #2\n🙂'))
    prompt = {
        "1": {"class_type": "EmptyImage", "inputs": {"width": 64, "height": 64, "batch_size": 2, "color": 9}},
        "2": {"class_type": "CreateVideo", "inputs": PICTURES | {"fps": 1}},
        "3": {"class_type": kind, "inputs": inputs | {"filename_prefix": name}},
    }
    extra_data = {"extra_pnginfo": {"workflow": graph.saved}} if from_editor else {}
    server.finish(server.queue(prompt, extra_data=extra_data))

    path = min((server.folder / "output").glob(f"{name}_*"))
    assert read_workflow(path) == (graph.saved if from_editor else prompt)
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(InputError, match="Download or save it again"):
        read_workflow(path)
