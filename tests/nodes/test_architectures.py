"""Every transformer class that ComfyUI supports, each built tiny."""

import re

import pytest

from support.architectures import ARCHITECTURES, flow
from support.cases import SWAPS, TOLERANCE, distance
from support.comfy import REPOSITORY
from support.sweep import RING_2, ULYSSES_2, ULYSSES_3, way_of
from support.workflow import host_is_old

pytestmark = pytest.mark.comfyui


def test_every_transformer_class_has_a_tiny_architecture(server):
    transformers = {name for name, sort in server.ask("TestSupportedModels").items() if sort == "transformer"}
    ours = {name for name, architecture in ARCHITECTURES.items() if architecture.kind != "unet"}
    assert transformers and transformers - ours == set()


def check(server, name, config):
    if host_is_old():
        pytest.skip("the classes are those of ComfyUI 0.33")
    start = len(server.log())
    found, way = way_of(server, name, config)
    assert "the workers give stock's result" not in server.log()[start:], "only other packs' code is checked"
    assert found < TOLERANCE, way
    assert way["engine"] == "comfyui", way


@pytest.mark.rotating("architectures on three workers")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_class_matches_stock_on_three_workers(server, name):
    check(server, name, ULYSSES_3)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_class_matches_stock_under_ulysses(server, name):
    check(server, name, ULYSSES_2)


@pytest.mark.rotating("architectures under ring")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_class_matches_stock_under_ring(server, name):
    check(server, name, RING_2)


@pytest.mark.rotating("architectures that swap the hidden state")
@pytest.mark.parametrize("exchange", SWAPS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_class_matches_stock_when_the_hidden_state_is_swapped(server, name, exchange):
    check(server, name, SWAPS[exchange])


# HiDream O1's own code keeps the prompt's keys for its next run, which so computes in another way.
@pytest.mark.rotating("architectures that repeat")
@pytest.mark.parametrize("name", [each for each in ARCHITECTURES if each != "HiDreamO1"])
def test_a_class_repeats_its_first_run_to_the_last_bit(server, name):
    if host_is_old():
        pytest.skip("the classes are those of ComfyUI 0.33")
    first, second = flow(server, name, ULYSSES_2 | {"share_by_speed": False}).sample().twice()
    assert distance(first, second) == 0


def test_the_manual_lists_every_class():
    listed = re.findall(r"^\| `(\w+)` ", (REPOSITORY / "docs/maintainers/classes.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(ARCHITECTURES), "run tests/sweep.py"
