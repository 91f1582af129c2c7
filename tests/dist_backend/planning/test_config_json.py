"""A config as JSON, and from Accelerate's variables."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import KERNELS, OFFLOADS, RANGES, ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.config_json import default_config, from_json, to_json

CONFIGS = st.builds(
    ParallelConfig,
    devices=st.sampled_from(["auto", "cpu", "0, 2"]),
    use_cfg_parallel=st.booleans(),
    attention_kernel=st.sampled_from(KERNELS),
    offload=st.sampled_from(OFFLOADS),
    watchdog_seconds=st.floats(0, 1e5),
    **{name: st.integers(*bounds) for name, bounds in RANGES.items()},
)


@given(CONFIGS)
def test_a_config_round_trips(config):
    assert from_json(to_json(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_with_defaults_for_what_it_leaves_out(encoding):
    text = '{"version": 1, "pipefusion_parallel_degree": 2, "attn_layer_num_for_pp": "3,1"}'
    assert from_json(text.encode(encoding)) == ParallelConfig(pipefusion_parallel_degree=2, attn_layer_num_for_pp="3,1")


def test_a_config_that_sets_merge_lora_opens_with_its_other_settings():
    assert from_json('{"version": 1, "merge_lora": true, "strict": true}') == ParallelConfig(strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ("[1]", "has no version"),
        ('{"ring_degree": 2}', "has no version"),
        ('{"version": 2}', "version 2.*reads up to 1. Update"),
        ('{"version": 1, "ulyses_degree": 2}', "no setting ulyses_degree. Its settings are devices"),
        ('{"version": 1, "use_cfg_parallel": "false"}', "true or false"),
    ],
)
def test_bad_json_says_why(text, message):
    with pytest.raises(InputError, match=message):
        from_json(text)


@given(st.sampled_from(list(vars(ParallelConfig()))), st.none() | st.floats() | st.text() | st.lists(st.integers()))
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        assert getattr(from_json(json.dumps({"version": 1, name: value})), name) == value
    except InputError as error:
        assert name in str(error)


@pytest.fixture
def variables(monkeypatch):
    return lambda **sizes: [monkeypatch.setenv(f"PARALLELISM_CONFIG_{name}_SIZE", size) for name, size in sizes.items()]


@pytest.mark.parametrize(
    ("sizes", "degrees"),
    [
        ({}, (1, 0, 1, 1)),
        ({"DP_REPLICATE": "2", "CP": " 2 ", "TP": ""}, (2, 2, 1, 1)),
        ({"DP_REPLICATE": "2", "DP_SHARD": "2", "CP": "2", "TP": "2"}, (4, 2, 2, 4)),
        ({"DP_SHARD": "2"}, (2, 0, 1, 2)),
    ],
)
def test_accelerates_variables_set_the_defaults(variables, sizes, degrees):
    variables(**sizes)
    config = default_config("cpu")
    assert (
        config.data_parallel_degree,
        config.ulysses_degree,
        config.tensor_parallel_degree,
        config.fsdp_degree,
    ) == degrees


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"TP": "two"}, "PARALLELISM_CONFIG_TP_SIZE is 'two'. Set it to a whole number from 1 to 64"),
        ({"CP": "0"}, "PARALLELISM_CONFIG_CP_SIZE is '0'"),
        ({"CP": "8", "TP": "4"}, "TP_SIZE=4, PARALLELISM_CONFIG_CP_SIZE=8, and do not fit.*makes 32 worker"),
    ],
)
def test_a_bad_variable_is_named(variables, sizes, message):
    variables(**sizes)
    with pytest.raises(InputError, match=message):
        default_config("cpu")
