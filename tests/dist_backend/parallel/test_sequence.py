"""Split attention on six real processes, in every arrangement of them."""

import json
import subprocess
import sys

import pytest

from comfyui_parallel_dit.dist_backend.pool.environment import worker_environment
from support.comfy import REPOSITORY

RANKS = 6


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    script, store = REPOSITORY / "tests/support/attention_ranks.py", tmp_path_factory.mktemp("ranks") / "store"
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), str(RANKS), store],
            stdout=subprocess.PIPE,
            env=worker_environment(["cpu"] * RANKS, rank, peer_to_peer=True),
        )
        for rank in range(RANKS)
    ]
    try:
        return [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_attention_is_exact_with_fewer_tokens_or_heads_than_workers_and_at_prime_lengths(findings):
    for errors in (rank["errors"] for rank in findings):
        assert len(errors) == 9
        assert all(0 < error < 2e-5 for error in errors.values()), errors


def test_attention_agrees_with_yunchang_at_even_sizes(findings):
    for rank in findings:
        assert len(rank["yunchang"]) == 5 and max(rank["yunchang"].values()) < 2e-5, rank["yunchang"]


def test_a_sum_through_the_host_reaches_every_rank(findings):
    assert [rank["staged sum"] for rank in findings] == [[6, 15]] * RANKS


def test_ring_holds_one_block_besides_its_own(findings):
    assert {max(held for held, _ in rank["ring"]) for rank in findings} == {10}


def test_ring_computes_while_the_next_block_travels(findings):
    lap = [True] * (RANKS - 1) + [False]
    assert all([travelling for _, travelling in rank["ring"]] == lap * 2 for rank in findings)


def test_ulysses_sends_half_the_keys_early_and_attends_to_one_batch_of_heads_while_the_others_travel(
    findings,
):
    assert {rank["heads"][0] for rank in findings} == {"SS SS " + "SS" + "SSS" + "WWWKS" * 3 + "WWW"}


def test_two_ring_workers_attend_to_their_own_keys_first_and_to_the_others_as_they_arrive(findings):
    assert {rank["heads"][1] for rank in findings} == {"SSS SSS " + "K" + "WWK" * 3}


def test_8_bit_exchange_is_near_but_not_exact(findings):
    # The values reach about 8.
    assert all(1e-3 < error < 0.4 for error in findings[0]["8 bits"]), findings[0]["8 bits"]
