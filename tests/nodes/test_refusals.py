"""What cannot be done is refused quickly and by name, and the queue goes on."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from support.cases import CASES, TOLERANCE, distance
from support.comfy import PromptError
from support.models import weights, write_model
from support.quantised import mark
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}


@pytest.fixture(scope="module")
def right(server):
    return Workflow(server, "wan_t2v", STOCK).sample().run()


@pytest.fixture
def refused(server, right):
    """Checks that a workflow fails with a message, that the next one is right, and that the workers were kept."""

    def run_a_good_prompt():
        assert distance(Workflow(server, "wan_t2v", TWO).sample().run(), right) < TOLERANCE

    def check(flow, message):
        run_a_good_prompt()
        workers = server.pids()
        with pytest.raises(PromptError, match=message):
            flow.sample().run()
        run_a_good_prompt()
        assert server.pids() == workers

    return check


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"devices": "63"}, "GPU 63 does not exist.*Set devices to"),
        ({"devices": "first two"}, "'first' is not a GPU number.*such as 0,1"),
        ({"devices": "cpu", "ulysses_degree": 8, "ring_degree": 8}, "makes 64 worker.*limit on the CPU is 16"),
        ({"ulysses_degree": 2, "fsdp_degree": 3}, "fsdp_degree is 3, .* are 2 worker.*to 1 or 2"),
        ({"attn_layer_num_for_pp": "1,1"}, "lists 2 stage.*Set pipefusion_parallel_degree to 2"),
        ({"ulysses": 2}, "has no setting ulysses. Its settings are devices, ulysses_degree"),
    ],
)
def test_a_bad_config(server, refused, config, message):
    refused(Workflow(server, "wan_t2v", config), message)


def truncated(path):
    path.write_bytes(write_model("wan_t2v", path).read_bytes()[:-1000])


def changed(**changes):
    def write(path):
        tensors = weights("wan_t2v") | changes
        write_model("wan_t2v", path, {name: tensor for name, tensor in tensors.items() if tensor is not None})

    return write


BAD_FILES = {
    "truncated": (truncated, "truncated.safetensors is truncated: its last 1,000 bytes.*Download"),
    "page": (lambda path: path.write_text("<!DOCTYPE html><html>Log in</html>"), "page.safetensors .* a web page"),
    "other": (
        lambda path: save_file({"a": torch.ones(2)}, path),
        "other.safetensors is not a diffusion model that ComfyUI knows",
    ),
    "scail": (
        changed(**{"patch_embedding_pose.weight": torch.ones(256, 20, 1, 2, 2)}),
        "(?s)scail.safetensors cannot be loaded by ComfyUI: .*size mismatch",
    ),
    "pointer": (
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"),
        "pointer.safetensors .* a Git LFS pointer",
    ),
    "novel": (
        changed(**{"blocks.0.ffn.0.comfy_quant": mark({"format": "fp3"})}),
        "novel.safetensors cannot be loaded by ComfyUI.*'fp3'.*update ComfyUI",
    ),
    "unscaled": (
        changed(**{"blocks.0.ffn.0.comfy_quant": mark({"format": "float8_e4m3fn"})}),
        "unscaled.safetensors cannot be loaded by ComfyUI.*Check the file",
    ),
    "narrow": (changed(**{"blocks.1.ffn.2.weight": torch.ones(256, 8)}), "narrow.safetensors .*blocks.1.ffn.2.weight"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file(server, refused, name):
    write, message = BAD_FILES[name]
    write(server.models / f"{name}.safetensors")
    refused(Workflow(server, "wan_t2v", TWO, file=f"{name}.safetensors"), message)


def test_a_file_outside_the_model_folders(server, refused):
    path = write_model("wan_t2v", server.folder / "outside.safetensors")
    for name in ("../../outside.safetensors", str(path)):
        refused(Workflow(server, "wan_t2v", TWO, file=name), "not in list")


def test_a_hook_round_the_whole_model_runs_as_in_stock(server, right):
    file = write_model("wan_t2v", server.models / "direct_harmless.safetensors").name
    ours, stock = (
        Workflow(server, "wan_t2v", config, file).patch("TestThirdPartyPatch", kind="harmless").sample().run()
        for config in (TWO, STOCK)
    )
    assert distance(ours, stock) < TOLERANCE < 0.1 < distance(ours, right)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("sd35", {"shapes": ((1, 16, 8, 26),)}),
        ("wan_t2v", {"text_width": 768}),
        ("flux_dev", {"shapes": ((1, 4, 8, 8),)}),
    ],
)
def test_conditioning_that_cannot_be_used_gets_stocks_error(server, refused, case, changes):
    case = replace(CASES[case], **changes)
    with pytest.raises(PromptError) as stock:
        Workflow(server, case, STOCK).sample().run()
    refused(Workflow(server, case, TWO), re.escape(str(stock.value).splitlines()[0]))
