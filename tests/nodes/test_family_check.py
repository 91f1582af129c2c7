"""The check that sends a model to the ComfyUI engine when its family would not compute it as ComfyUI does."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui
from comfyui_parallel_dit.dist_backend.models.families import all_families
from comfyui_parallel_dit.dist_backend.planning.config import CACHE_VARIABLE
from comfyui_parallel_dit.nodes.bridge.families.configs import KNOWN_CONFIGS
from comfyui_parallel_dit.nodes.bridge.families.probes import PROBES
from support.comfy import REPOSITORY
from support.workflow import host_is_old, host_version

# Added to the ends of files in a copy of the checkout, as an update of ComfyUI might change them.
UPDATES = {
    "krea2/model.py": """
import functools
_before = SingleStreamDiT._forward
SingleStreamDiT._forward = functools.wraps(_before)(lambda *args, **kwargs: _before(*args, **kwargs) * 1.001)
""",
    "cogvideo/model.py": "\ndel CogVideoXTransformer3DModel\n",
}


def on_an_update(test):
    return pytest.mark.comfyui(pytest.mark.slow(test))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    if host_is_old():
        pytest.skip("this ComfyUI lacks some families")
    folder, checkout = tmp_path_factory.mktemp("update"), find_comfyui()
    (copy := folder / "ComfyUI").mkdir()
    for entry in checkout.iterdir():
        if entry.name != "comfy":
            (copy / entry.name).symlink_to(entry)
    shutil.copytree(checkout / "comfy", copy / "comfy")
    for name, lines in UPDATES.items():
        with open(copy / "comfy" / "ldm" / name, "a") as file:
            file.write(lines)
    command = [sys.executable, "-m", "support.family_checks", copy, checkout, folder / "answers.json"]
    subprocess.run(command, cwd=REPOSITORY / "tests", env=os.environ | {CACHE_VARIABLE: str(folder)}, check=True)
    return json.loads((folder / "answers.json").read_text())


def test_every_family_has_its_configs_and_a_tiny_model_of_one_of_its_classes():
    assert set(KNOWN_CONFIGS) == set(PROBES) == {family.name for family in all_families()}
    assert all(probe.kind in KNOWN_CONFIGS[name].classes.split() for name in PROBES for probe in PROBES[name])


@on_an_update
def test_every_class_that_has_a_forward_spec_has_a_family(answers):
    with_family, with_spec = answers["classes"]
    assert with_family == with_spec


@on_an_update
def test_a_changed_forward_is_noticed_and_the_other_families_still_agree(answers):
    reasons = {family: reason for family, reason in answers["forwards"].items() if reason}
    assert set(reasons) == {"Krea 2", "CogVideoX"}
    assert reasons["Krea 2"] == "a version of Krea 2 that this ComfyUI computes differently (by 1e-03 in a check)"
    assert "a failed comparison of CogVideoX with this ComfyUI's model (AttributeError" in reasons["CogVideoX"]


@on_an_update
def test_a_result_is_remembered_and_a_check_that_failed_is_tried_again(answers):
    reasons = {name: reason for name, reason in answers["models"].items() if reason}
    assert reasons.pop("krea2") == answers["forwards"]["Krea 2"]
    assert set(reasons) == {"cogvideox", "cogvideox_15", "cogvideox_learned"}
    assert "no such python" in reasons["cogvideox"]


@on_an_update
def test_a_check_can_be_cancelled(answers):
    assert answers["cancelled"] is True


@on_an_update
def test_a_variant_with_a_feature_that_the_family_lacks_is_named(answers):
    assert answers["variants"] == {
        "gated": "a variant of MiniMax H3 with gated compression",
        "gated by config": "a variant of MiniMax H3 with gate_compress = True",
        "a bank of heads": "a variant of MiniMax H3 with pdd_steps = 8",
        "not gated": None,
        "another theta": "a variant of Flux.1 with theta = 500",
        "an unknown key": "a variant of Wan with someones_feature = True",
        "a key that is read": "a variant of LTX-2 with use_prompt_adaln_single = False",
        "a key at its default": None,
        "a key that changes no weight": "a variant of Flux.1 with ref_index_scale = 3.0",
    }


@on_an_update
def test_a_subclass_or_a_relative_has_no_family(answers):
    assert answers["subclass"] == "a model of the class Flux, which has no family"
    assert answers["relative"] == "a model of the class LongCatImage, which has no family"


@on_an_update
def test_the_comfyui_that_the_tests_run_on_needs_no_check(answers):
    if host_version() != (0, 33, 0):
        pytest.skip("if the whole suite passes on this ComfyUI, add its digest to PROVEN in verdicts.py")
    assert answers["is proven"]
