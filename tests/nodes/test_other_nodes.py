"""Nodes that read or change our MODEL and VAE find what they would in stock's."""

import pytest
import torch
from safetensors.torch import load_file

from support import vaes
from support.cases import AXES, TOLERANCE, distance
from support.comfy import PromptError
from support.loras import lora
from support.models import weights, write_model
from support.quantised import SAFETENSORS, write_quantised
from support.virtual_gpu.machine import GB
from support.workflow import STOCK, Workflow, host_is_old

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = AXES["ulysses"]
WAN = "wan_t2v"
SERVERS = ["server", "static_server"]


@pytest.mark.sampled
@pytest.mark.parametrize("change", ["circular", "copy", "weight", "hook", "read"])
@pytest.mark.parametrize(("kind", "shape"), [("flux", (1, 16, 5, 7)), ("wan21", (1, 16, 2, 5, 3))])
def test_a_node_may_read_or_change_the_vae(static_server, kind, shape, change):
    file, start = vaes.write(static_server, kind), len(static_server.log())
    plain = vaes.queue(static_server, file, STOCK, "VAEDecode", shape).result()

    def run(config):
        own = static_server.folder / "models" / "vae" / f"{static_server.new_name()}.safetensors"
        own.symlink_to(own.with_name(file))
        flow = vaes.queue(static_server, own.name, config, "VAEDecode", shape, change=change)
        return flow.result(), flow.again()

    stock, ours = run(STOCK), run(TWO)
    assert max(map(distance, ours, stock)) < TOLERANCE
    is_changed = change != "read"
    assert (distance(stock[0], plain) > 10 * TOLERANCE) == is_changed
    assert ("runs as stock, on one device: it has" in static_server.log()[start:]) == is_changed


def saved(server, flow, node, **inputs):
    """Each of two prompts' files."""
    prefix, found = f"saved_{server.new_name()}", []
    saver = flow.add(node, filename_prefix=prefix, **inputs)[0]
    for number in range(2):
        flow.nodes[saver]["inputs"]["filename_prefix"] = f"{prefix}_{number}"
        server.finish(server.queue(flow.nodes))
        found.append(load_file(next((server.folder / "output").glob(f"{prefix}_{number}_*"))))
    return found


@pytest.mark.parametrize("which", SERVERS)
@pytest.mark.parametrize(("scale", "weight_dtype"), [(1, "fp8_e4m3fn"), (1.1, "default")])
def test_the_saved_difference_of_two_models(request, which, scale, weight_dtype):
    server, files = request.getfixturevalue(which), []
    for factor in (1, scale):
        tensors = {name: (each * factor).bfloat16() for name, each in weights(WAN).items()}
        files.append(write_model(WAN, server.models / f"difference_{server.new_name()}.safetensors", tensors).name)

    def difference(config):
        flow = Workflow(server, WAN, config, files[1], weight_dtype)
        model = flow.add(
            "ModelMergeSubtract", model1=flow.model, model2=flow.load(files[0], weight_dtype), multiplier=1
        )
        return saved(server, flow, "LoraSave", model_diff=model, rank=8, lora_type="full_diff", bias_diff=True)

    expected = difference(STOCK)
    assert expected[0]
    if which == "static_server":
        assert any(each.any() for each in expected[0].values()) == (scale != 1)
    torch.testing.assert_close(difference(TWO), expected, rtol=0, atol=0)


def quantised(server, kind):
    if kind == "w4a8" and host_is_old():
        pytest.skip("w4a8 needs ComfyUI 0.33")
    if not (path := server.models / f"other_nodes_{kind}.safetensors").exists():
        write_quantised(WAN, kind, path)
    return path.name


@pytest.mark.rotating("formats saved")
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("kind", SAFETENSORS)
def test_a_quantised_model_is_saved(server, static_server, has_lora, kind):
    """Under dynamic VRAM, stock itself cannot save integers."""

    def files(server, config):
        flow = Workflow(server, WAN, config, quantised(server, kind)).lora(lora(WAN) if has_lora else None)
        return [_as_bytes(file) for file in saved(server, flow, "ModelSave", model=flow.model)]

    expected, ours = files(static_server, STOCK), files(server, TWO)
    assert files(static_server, TWO) == expected and expected[0]
    try:
        assert ours == files(server, STOCK)
    except PromptError as error:
        assert "can require gradients" in str(error)
        # The other weights keep the file's dtype there.
        packed = [name for name, (dtype, _) in expected[0].items() if not dtype.is_floating_point]
        assert packed and all(each[name] == expected[0][name] for each in ours for name in packed)


def _as_bytes(tensors):
    return {name: (each.dtype, bytes(each.flatten().view(torch.uint8).numpy())) for name, each in tensors.items()}


@pytest.mark.sampled
@pytest.mark.parametrize("which", SERVERS)
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("kind", SAFETENSORS)
def test_the_fallback_runs_again_and_again_on_each_format(request, which, has_lora, kind):
    server = request.getfixturevalue(which)
    file, name = quantised(server, kind), server.lora_file(lora(WAN)) if has_lora else None

    def flow(config):
        return Workflow(server, WAN, config, file).lora(name).patch("TestHoldsLock").sample(steps=1)

    expected, ours = flow(STOCK).settled(), flow(TWO)
    assert [distance(ours.again(), expected) for _ in range(3)] == [0] * 3


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_latent_past_the_limit_is_refused_before_it_is_copied(server, is_applied):
    flow = Workflow(server, WAN, STOCK if is_applied else TWO)
    flow = flow.apply(TWO) if is_applied else flow
    flow.latent = flow.add("TestVastLatent", height=2 * 41, width=2 * 97_561)
    # On so small a GPU, a copy of the latent would fail with another error.
    server.gpus.resize([GB] * 4)
    try:
        with pytest.raises(PromptError, match="4,000,001 tokens, and the limit is 4,000,000"):
            flow.sample().run()
    finally:
        server.gpus.resize([24 * GB] * 4)
