"""What a run leaves out must change from commit to commit, and must never be a whole format, model or axis."""

import itertools

from support.sampling import covering, rotating

MODELS, AXES = "abcdefg", range(4)
COMBINATIONS = [{"model": model, "axis": axis} for model, axis in itertools.product(MODELS, AXES)]
SEEDS = [f"{each:08x}" for each in range(200)]


def test_every_sample_is_small_and_has_every_value():
    for seed in SEEDS:
        chosen = [COMBINATIONS[at] for at in covering(COMBINATIONS, seed)]
        assert len(chosen) == len(MODELS)
        assert {each["model"] for each in chosen} == set(MODELS)
        assert {each["axis"] for each in chosen} == set(AXES)


def test_a_seed_repeats_its_choice_and_no_case_is_always_left_out():
    for choose in (lambda seed: covering(COMBINATIONS, seed), lambda seed: rotating(COMBINATIONS, 2, seed)):
        assert choose(SEEDS[0]) == choose(SEEDS[0])
        assert set().union(*map(choose, SEEDS)) == set(range(len(COMBINATIONS)))
