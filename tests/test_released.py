"""What 0.1.0 offered to programs, scripts and saved workflows. A later release may add to it, and take nothing away.

The files in `saved/0.1.0/interface` were written by that release. Of its Python names, they keep those that the
manual shows.
"""

import hashlib
import json
import os
from pathlib import Path

import pytest

from comfyui_parallel_dit import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.config_json import from_json, to_json
from support import interface
from support.cases import TOLERANCE, distance
from support.workflow import STOCK, Workflow

SAVED = Path(__file__).parent / "saved" / "0.1.0" / "interface"
PYTHON, FLAGS = (json.loads((SAVED / f"{name}.json").read_text()) for name in ("python", "flags"))

# Required inputs, and then optional ones. Saved workflows store their values by position.
NODES = {
    "ParallelDiTLoader": ("unet_name weight_dtype", "config"),
    "ParallelDiTCheckpointLoader": ("ckpt_name", "config"),
    "ParallelDiTVAELoader": ("vae_name", "config"),
    "ParallelDiTConfig": (
        "",
        "devices ulysses_degree ring_degree use_cfg_parallel attention_kernel watchdog_seconds fsdp_degree offload "
        "data_parallel_degree tensor_parallel_degree pipefusion_parallel_degree num_pipeline_patch "
        "attn_layer_num_for_pp warmup_steps share_by_speed exchange_8bit use_profiler pool",
    ),
    "ParallelDiTSampler": (
        "model seed steps cfg sampler_name scheduler positive negative latent_image denoise",
        "variations",
    ),
    "ParallelDiTStepCache": (
        "model",
        "threshold method start_percent end_percent self_attention_every cross_attention_every",
    ),
    "ParallelDiTFastAttention": ("model", "n_calib threshold window_size"),
}
STATUS = {
    "": "state failed phase run plan split models workers last_error",
    "plan": "devices ulysses ring cfg kernel patience fsdp offload data tensor stages patches stage_blocks warmup "
    "automatic by_speed in_8_bits is_traced compile machines text",
    "split": "teams rows ring ulysses speeds reason predicted_seconds",
    "models": "name dtype family weight_bytes fsdp offloaded patched_weights",
    "workers": "rank pid device host name total_bytes place weight_bytes compute_seconds wait_seconds sent_bytes "
    "peak_bytes activation_bytes compiled_graphs",
}


def lacking(keys, found):
    return set(keys.split()) - set(found[0] if isinstance(found, list) else found)


@pytest.mark.parametrize("path", PYTHON)
def test_a_program_finds_each_name_with_its_parameters(path):
    now = interface.describe(interface.find(path))
    for member, old in PYTHON[path].items():
        assert member in now
        if old is not None:
            assert now[member][: len(old)] == old
            assert all(len(added) == 3 for added in now[member][len(old) :]), "a new parameter needs a default"


@pytest.mark.parametrize("command", FLAGS)
def test_a_script_finds_each_flag(command):
    now = interface.flags()[command]
    for flag, (count, default, choices) in FLAGS[command].items():
        if now[flag][:2] == ["+", f"[{default}]"]:
            # It takes several values now.
            continue
        # With no --gpu, the plan command's simulation is still of an h100.
        assert now[flag][:2] == [count, default] or (command, flag) == ("plan", "--gpu")
        assert set(choices) <= set(now[flag][2])


def test_a_saved_config_opens_whole():
    text = (SAVED / "config.json").read_text()
    config = from_json(text)
    assert config == ParallelConfig(
        "0-3", 1, 2, False, "torch", 30, 2, "model", 1, 1, 2, 4, "1,3", 2, False, True, True
    )
    assert json.loads(text).items() <= json.loads(to_json(config)).items()


@pytest.mark.comfyui
@pytest.mark.parametrize("node", NODES)
def test_a_node_has_its_inputs_in_their_order(server, node):
    order, (required, optional) = (
        server.request(f"/object_info/{node}")[node]["input_order"],
        map(str.split, NODES[node]),
    )
    assert order["required"] == required
    assert order["optional"][: len(optional)] == optional


@pytest.mark.comfyui
def test_each_route_has_its_keys(server):
    # Loading alone may be over too soon to be seen as a phase.
    server.request("/parallel_dit/release", {})
    flow = Workflow(server, "wan_t2v", {"ulysses_degree": 2}).sample(steps=40).queue()
    during = {}
    while not server.request(f"/history/{flow.prompt}"):
        during |= {name: value for name, value in server.status().items() if value}
    flow.result()
    assert not lacking("steps seconds_a_step", during["run"]) and not lacking("kind text share", during["phase"])
    status = server.status()
    assert not any(lacking(keys, status[part] if part else status) for part, keys in STATUS.items())
    assert (status["plan"]["ulysses"], status["split"]["teams"], status["workers"][1]["place"]) == (2, 1, "idle")

    plan = server.request("/parallel_dit/plan", {"devices": "0,1"})
    assert not lacking("problem workers remarks", plan) and not lacking("device machine parts", plan["workers"])
    assert not lacking("what part of", plan["workers"][0]["parts"])
    saved = {"nodes": [{"id": 1, "type": "UNETLoader", "widgets_values": [server.model_file("wan_t2v")]}]}
    converted = server.request("/parallel_dit/convert", {"to": "parallel", "workflow": saved})
    assert not lacking("workflow changed kept", converted) and not lacking("node title file text", converted["changed"])
    doctor = server.request("/parallel_dit/doctor", {})
    assert not lacking("versions workers advice", doctor)
    assert not lacking("device name total_bytes free_bytes backend kernels bandwidth", doctor["workers"])
    assert not lacking(STATUS[""], server.request("/parallel_dit/release", {}))


@pytest.mark.comfyui
def test_a_saved_calibration_is_found_and_used(server):
    def digest(data):
        return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()

    path = server.models / server.model_file("wan_t2v")
    settings = {
        "model": [str(path), "torch.float32", "torch.float32"],
        "loras": hashlib.sha256(b"{}").hexdigest(),
        "latent": [1, 16, 5, 9, 14],
        "sigmas": [1.0, 0.88889, 0.0],
        "sampler": "sample_euler",
        "cfg": 3.0,
        "n_calib": 7,
        "window_size": 9,
    }
    # For two steps of two layers. The second step may repeat the first one's attention.
    errors = [[[None, None, None]] * 2, [[0.0, None, None]] * 2]
    stamp = f"{path.stat().st_size}-{path.stat().st_mtime_ns}-{path.stat().st_ino}"
    file = Path(os.environ["PARALLEL_DIT_CACHE"], "calibrations", f"{digest(settings)[:24]}.json")
    file.parent.mkdir(exist_ok=True)
    saved = {"version": 1, "settings": settings, "model_stamp": stamp, "checksum": digest(errors), "errors": errors}
    file.write_text(json.dumps(saved))

    logged = len(server.log())
    flow = Workflow(server, "wan_t2v", {"ulysses_degree": 2}).patch(
        "ParallelDiTFastAttention", n_calib=7, window_size=9
    )
    ours = flow.sample(steps=2).run()
    assert "alibrating" not in server.log()[logged:]
    assert distance(ours, Workflow(server, "wan_t2v", STOCK).sample(steps=2).run()) > TOLERANCE
