import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import WATCHDOG_VARIABLE, ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.parsing import parse_block_counts, parse_devices
from comfyui_parallel_dit.dist_backend.planning.plan import make_plan


@pytest.mark.parametrize(
    "text",
    [
        *[
            "0,1",
            "0, 1",
            "0 1",
            "0;1",
            "cuda:0,cuda:1",
            "0-1",
            " 0 - 1\r\n",
            "[0, 1]",
            "'0','1'",
            "GPU 0, GPU 1",
            "0,1,",
        ],
        *["\ufeff0,\u00a01", "\uff10\uff0c\uff11", "0\u20131", "cuda:0-cuda:1", "0\t1"],
    ],
)
def test_gpus_can_be_typed_in_any_usual_way(text):
    assert parse_devices(text) == (0, 1)


@pytest.mark.parametrize(("text", "meaning"), [("CPU", "cpu"), (" Auto ", "auto"), ("", "auto"), ("3,0-1", (3, 0, 1))])
def test_other_device_texts(text, meaning):
    assert parse_devices(text) == meaning


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("0,0", "listed twice"),
        ("3-1", "backwards"),
        ("-1", "not a GPU number"),
        ("0.1", "not a GPU number"),
        ("cpu,0", "not a GPU number"),
        ("0-9999", "limit of 64"),
        (",", "names no GPU"),
    ],
)
def test_bad_device_texts_say_why(text, why):
    with pytest.raises(InputError, match=f"{why}.*Write auto, cpu"):
        parse_devices(text)


@given(st.text() | st.text("0123456789,;- cudagp:"))
def test_any_text_is_understood_or_refused(text):
    try:
        devices = parse_devices(text)
    except InputError as error:
        assert "devices is" in str(error)
    else:
        assert devices in ("auto", "cpu") or 0 < len(set(devices)) == len(devices) <= 64


@given(st.lists(st.integers(0, 99), min_size=1, max_size=64, unique=True), st.sampled_from([",", ", ", " ", " ; "]))
def test_a_typed_list_keeps_its_numbers_and_order(numbers, separator):
    assert parse_devices(separator.join(f"cuda:{number}" for number in numbers)) == tuple(numbers)


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({}, 4, "automatic 4 x ring 1 x CFG 1 on cuda:0, cuda:1, cuda:2, cuda:3"),
        ({}, 1, "Ulysses 1 x ring 1 x CFG 1 on cuda:0"),
        ({}, 0, "automatic 2 x ring 1 x CFG 1 on cpu, cpu"),
        ({"devices": "cpu", "ring_degree": 3}, 4, "Ulysses 1 x ring 3 x CFG 1 on cpu, cpu, cpu"),
        ({"devices": "3,1", "use_cfg_parallel": True}, 4, "Ulysses 1 x ring 1 x CFG 2 on cuda:3, cuda:1"),
        ({"ring_degree": 2}, 4, "automatic 2 x ring 2 x CFG 1 on cuda:0, cuda:1, cuda:2, cuda:3"),
    ],
)
def test_ulysses_takes_the_devices_that_are_left(settings, gpus, expected):
    assert str(make_plan(ParallelConfig(**settings), gpus)) == expected


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        ({"ulysses_degree": 3}, 2, "makes 3 worker.*gives 2 GPU.*Set ulysses_degree to 2"),
        ({"ulysses_degree": 2}, 4, "Set ulysses_degree to 4, or devices to 0,1"),
        ({"use_cfg_parallel": True}, 3, "makes 2 worker.*gives 3 GPU.*use_cfg_parallel to false"),
        ({"devices": "0,2"}, 2, "GPU 2 does not exist.*sees 2 GPU.*auto or 0,1"),
        ({"devices": "0"}, 0, "GPU 0 does not exist.*no GPU.*Set devices to cpu"),
        (
            {"tensor_parallel_degree": 2, "data_parallel_degree": 2},
            6,
            "makes 4 worker.*6 and data_parallel_degree to 1",
        ),
        ({"attn_layer_num_for_pp": "20,0"}, 2, "above 0 for each stage, such as 20,20"),
        ({"ring_degree": 0}, 2, "ring_degree is 0.*from 1 to 64"),
        ({"ulysses_degree": 1.5}, 2, "whole number"),
        ({"attention_kernel": "xformers"}, 2, "Choose one of auto"),
        ({"watchdog_seconds": math.nan}, 2, "watchdog_seconds is nan"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_numbers_and_a_remedy(settings, gpus, message):
    with pytest.raises(InputError, match=message):
        make_plan(ParallelConfig(**settings), gpus)


@pytest.mark.parametrize("text", ["20,18", " 20 18\n", "[20, 18]", "20;18;", "\uff12\uff10\uff0c18"])
def test_block_counts_can_be_typed_in_any_usual_way(text):
    assert parse_block_counts(text) == (20, 18)


def test_the_config_overrides_the_servers_patience(monkeypatch):
    monkeypatch.setenv(WATCHDOG_VARIABLE, " 600 ")
    assert (ParallelConfig().patience(), ParallelConfig(watchdog_seconds=5).patience()) == (600, 5)
    monkeypatch.setenv(WATCHDOG_VARIABLE, "ten minutes")
    with pytest.raises(InputError, match=WATCHDOG_VARIABLE):
        ParallelConfig().patience()
