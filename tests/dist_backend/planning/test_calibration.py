"""Choosing fast attention's methods from a calibration, and its file."""

import json
import logging

import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.approximations import AttentionMethod
from comfyui_parallel_dit.dist_backend.planning.calibration import choose_methods, relative_errors, saved_or_measured
from comfyui_parallel_dit.dist_backend.planning.config import CACHE_VARIABLE

ERRORS = [[[None, None, 0.5]], [[0.1, 0.01, 0.5]]]
SETTINGS = {"model": "wan", "window_size": 64}


def letters(steps, threshold):
    names = {
        AttentionMethod.SHARE: "S",
        AttentionMethod.WINDOW: "W",
        AttentionMethod.CFG: "C",
        AttentionMethod.KEEP_OUTPUT: "o",
        AttentionMethod.KEEP_RESIDUAL: "r",
    }
    chosen = choose_methods([[step] for step in steps], threshold)
    return ["".join(letter for flag, letter in names.items() if method & flag) for (method,) in chosen]


def test_what_is_reused_ages_until_it_must_be_computed_again():
    steps = [[None, None, None]] + [[0.06, 0.03, None]] * 5
    assert letters(steps, 0.1) == ["or", "Sor", "Wr", "Wr", "o", "So"]
    assert letters(steps, 0) == [""] * 6


def test_the_errors_of_the_window_and_of_cfg_add_up():
    steps = [[None, None, 0.2], [1, 0.03, 0.06], [1, 0.03, 0.06], [1, 1, 0.06], [1, 0.05, 0.2]]
    assert letters(steps, 0.1) == ["r", "WCr", "Wr", "C", ""]


def test_a_deeper_layer_may_be_further_off():
    errors = [[[None] * 3] * 2, [[0.07, None, None]] * 2]
    assert [bool(method & AttentionMethod.SHARE) for method in choose_methods(errors, 0.1)[1]] == [False, True]


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Returns whether it had to measure."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))

    def ask(settings=SETTINGS, stamp="1"):
        measured = []
        assert saved_or_measured(settings, stamp, lambda: measured.append(1) or ERRORS) == ERRORS
        return bool(measured)

    return ask


def test_a_calibration_is_reused_only_for_the_same_settings(ask):
    assert [ask(), ask(), ask(SETTINGS | {"window_size": 32}), ask()] == [True, False, True, False]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text[:40], "char"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace("0.01", "0.02"), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version is stale"),
        (lambda text: json.dumps(json.loads(text) | {"model_stamp": "0"}), "model_stamp is stale"),
    ],
)
def test_a_damaged_or_stale_calibration_is_rebuilt_with_a_warning(ask, tmp_path, caplog, change, reason):
    ask()
    (path,) = (tmp_path / "calibrations").iterdir()
    path.write_text(change(path.read_text()))
    with caplog.at_level(logging.WARNING):
        assert [ask(), ask()] == [True, False]
    assert reason in caplog.text


def test_a_calibration_that_cannot_be_saved_is_still_used(ask, tmp_path, caplog):
    (tmp_path / "calibrations").touch()
    assert ask()
    assert f"Set {CACHE_VARIABLE}" in caplog.text


def test_a_run_that_gives_nan_is_an_error_and_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    sums = {0: torch.ones(2, 4), 1: torch.full((2, 4), torch.nan)}
    with pytest.raises(InputError, match="NaN"):
        saved_or_measured(SETTINGS, "stamp", lambda: relative_errors(sums, 2))
    assert not list(tmp_path.rglob("*.json"))
