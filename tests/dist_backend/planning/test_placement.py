"""Choosing where the weights go, on cards of any size and speed."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning import planner
from comfyui_parallel_dit.dist_backend.planning.advice import advise
from comfyui_parallel_dit.dist_backend.planning.config import MEMORY_VARIABLE, ParallelConfig, memory_limit
from comfyui_parallel_dit.dist_backend.planning.cost import LayerShape, ModelShape, Work
from comfyui_parallel_dit.dist_backend.planning.encoder import GpuRoom, encoder_bytes_by_gpu
from comfyui_parallel_dit.dist_backend.planning.hardware import GPUS, Card
from comfyui_parallel_dit.dist_backend.planning.placement import Footprint, Placement, Room
from comfyui_parallel_dit.dist_backend.planning.placement_choice import Demand, Placer
from comfyui_parallel_dit.dist_backend.planning.plan import ALONE, SHARDED, STAGED, WHOLE, Plan, make_plan
from comfyui_parallel_dit.dist_backend.planning.simulation import devices_of
from comfyui_parallel_dit.dist_backend.planning.traffic import Links, TransferSpeeds
from comfyui_parallel_dit.dist_backend.utils.shares import capped, consecutive

GB, WIDTH = 10**9, 5120
FOUR, TWO = Plan(("cpu",) * 4, ulysses=4), Plan(("cuda:0", "cuda:1"), ulysses=2)
AUTOMATIC = replace(TWO, automatic=True)
NVLINK, PCIE = TransferSpeeds(link=200e9, host=20e9), TransferSpeeds(link=6e9, host=12e9)
SHAPE = ModelShape(
    [
        LayerShape(40, ["video"], ["video"], 40, WIDTH, 4 * WIDTH**2, 2 * WIDTH**2),
        LayerShape(40, ["video"], [], 0, 13824, 2 * WIDTH * 13824, 0),
    ],
    ["video"],
    40,
    WIDTH,
    2,
)


def model_of(size):
    block = int(size * GB / 40)
    return Footprint(GB // 10, 40 * block, block, 0, 10**5, blocks=[block] * 40)


WAN_14B = model_of(28)


def chosen(plan, rooms, speeds=PCIE, footprint=WAN_14B, activations=0, current=None, ram=math.inf):
    demand = Demand(activations * GB, 1 / len(rooms))
    placer = Placer(plan, footprint, demand, lambda: 1 / 0, lambda: Links([speeds] * len(rooms), ram), current)
    return placer.choose([Room(each * GB) for each in rooms])


def test_a_model_that_fits_is_left_whole_and_nothing_is_measured():
    placer = Placer(replace(FOUR, automatic=True), WAN_14B, Demand(0, 1), lambda: 1 / 0, lambda: 1 / 0)
    assert placer.choose([Room(30 * GB)] * 4).placement == Placement((1,) * 4)


@pytest.mark.parametrize(
    ("room", "speeds", "shards", "kept"),
    [(20, NVLINK, 2, 1), (10, NVLINK, 4, 1), (6, NVLINK, 4, 0.55), (20, PCIE, 1, 0.65)],
)
def test_a_fast_link_shards_as_little_as_it_can_and_a_slow_one_offloads(room, speeds, shards, kept):
    assert chosen(FOUR, [room] * 4, speeds).placement == Placement((kept,) * 4, shards)


def test_weights_that_ram_cannot_cache_are_sharded_even_on_a_slow_link():
    assert chosen(FOUR, [20] * 4, ram=0).placement == Placement((1,) * 4, 2)


def test_what_the_user_asks_for_wins():
    assert chosen(replace(FOUR, fsdp=4), [80] * 4).placement == Placement((1,) * 4, 4)
    assert chosen(replace(FOUR, fsdp=2), [10] * 4, NVLINK).placement.shards == 2
    assert chosen(replace(FOUR, offload="sequential"), [80] * 4, NVLINK).placement == Placement((0,) * 4)


def test_a_large_card_holds_it_all_whatever_the_small_one_lacks():
    assert chosen(TWO, [50, 13]).placement == Placement((1, 0.4))


@pytest.mark.parametrize("rooms", [(0.95, 0.42), (0.42, 0.95)])
def test_shards_follow_the_rooms(rooms):
    fit = chosen(replace(TWO, fsdp=2), [28.1 * each for each in rooms])
    assert fit.fits and not fit.placement.offloaded
    assert (fit.placement.portions[0] > 1.3) == (rooms[0] > rooms[1])


def test_each_stage_is_judged_against_its_own_card():
    staged = replace(TWO, ulysses=1, stages=2)
    assert chosen(replace(staged, stage_blocks=(30, 10)), [22, 8]).placement == Placement((1, 1), stage_blocks=(30, 10))
    assert chosen(replace(staged, stage_blocks=(10, 30)), [22, 8]).placement.kept == (1, 0.3)
    assert chosen(staged, [22, 8]).placement == Placement((1, 1), stage_blocks=(29, 11))
    assert chosen(staged, [22, 22]).placement.stage_blocks == (20, 20)


def test_a_card_with_little_room_takes_fewer_tokens():
    fit = chosen(TWO, [60, 5.5], activations=16)
    assert fit.fits and fit.activations == pytest.approx([12 * GB, 4 * GB])
    assert not chosen(replace(TWO, by_speed=False), [60, 5.5], activations=16).fits


def test_a_small_change_of_room_moves_no_shard():
    first = chosen(plan := replace(TWO, fsdp=2), [26, 10]).placement
    assert chosen(plan, [25.9, 10.1], current=first).placement == first != chosen(plan, [25.9, 10.1]).placement


@given(st.lists(st.integers(2, 40), min_size=1, max_size=8), st.floats(1e8, 1e12), st.floats(1e8, 1e12))
def test_the_choice_always_fits(rooms, link, host):
    placement = chosen(Plan(("cpu",) * len(rooms), len(rooms)), rooms, TransferSpeeds(link, host)).placement
    assert all(placement.bytes_needed(WAN_14B, rank) <= room * GB + 1 for rank, room in enumerate(rooms))
    assert len(rooms) % placement.shards == 0


def advised(cards, size, tokens, batch=1, link=None, host=None, **others):
    devices = devices_of([Card(*each) for each in cards], peer_to_peer=False)
    if link:
        speeds = [TransferSpeeds(link, each) for each in host or (12e9, 12e9)]
        rates = replace(devices.rates, link=link, pair_link=link)
        devices = replace(devices, rates=rates, links=Links(speeds, math.inf))
    return advise(AUTOMATIC, model_of(size), SHAPE, Work(batch, {"video": tokens}), devices, **others)


def gain(advice):
    return advice.best_seconds / advice.options[0].seconds


LARGE, SMALL = ("rtx3090", 24), ("rtx3090", 12)


@pytest.mark.parametrize(
    ("cards", "size", "tokens", "link", "host", "kind"),
    [
        ((LARGE, SMALL), 14, 32760, None, None, WHOLE),
        ((LARGE, SMALL), 26, 4096, 200e9, (2e9, 2e9), SHARDED),
        ((LARGE, SMALL), 28, 1024, 0.8e9, (3e9, 0.8e9), STAGED),
        ((("rtx3060", 8), ("rtx5090", 32)), 20, 1024, 0.8e9, (0.8e9, 12e9), ALONE),
    ],
)
def test_each_kind_of_placement_wins_where_it_should(cards, size, tokens, link, host, kind):
    advice = advised(cards, size, tokens, link=link, host=host)
    assert advice.chosen.placement.kind == kind and advice.chosen.placement.alone in (None, 1)
    assert gain(advice) >= 1 if kind == ALONE else gain(advice) > 1.3


CARDS = st.tuples(st.sampled_from(sorted(GPUS)), st.sampled_from([8, 12, 16, 24, 48]))


@settings(max_examples=60)
@given(CARDS, CARDS, st.integers(2, 60), st.sampled_from([256, 4096, 32760]), st.integers(1, 2), st.floats(2e8, 2e10))
def test_a_second_card_is_never_predicted_to_be_slower_than_the_best_alone(one, other, size, tokens, batch, link):
    advice = advised((one, other), size, tokens, batch, link)
    is_too_large_for_one = tokens * batch * 10**5 + 4 * GB + size * GB / 20 > min(one[1], other[1]) * GB
    assert gain(advice) > 0.999 or is_too_large_for_one


def test_a_split_that_does_not_fit_loses_and_the_reason_says_so():
    advice = advised([("rtx3090", 6)] * 2, 1, 60000, link=1e6)
    assert advice.options[0].split.workers == 2
    assert "one worker would be faster, but lacks room for its 6.0 GB" in planner.explain(advice.options)


def test_other_models_stay_loaded_only_while_all_fit_and_that_is_no_slower():
    def keeps(rooms, link):
        return advised(
            (LARGE, LARGE), 19.5, 16000, link=link, beside=[Room(GB * each) for each in rooms], other_bytes=15 * GB
        )

    assert keeps([9, 24], 6e9).keeps_others and keeps([9, 24], 6e9).chosen.placement != Placement((1, 1))
    assert not keeps([5, 12], 6e9).keeps_others
    assert not keeps([0.5, 24], 6e9).keeps_others, "one card would have to do all the work"


@pytest.mark.parametrize(
    ("sizes", "encoder", "models", "found"),
    [
        ((48, 24), 10, 20, (10, 0)),
        ((24, 24), 14.6, 19.5, (14.6, 0)),
        ((24, 12), 6.7, 19.5, (0, 6.7)),
        ((12, 24), 14.6, 10, (0, 14.6)),
        ((24, 12), 28, 2, (20, 8)),
        ((12, 12), 30, 2, (30, 0)),
    ],
)
def test_a_text_encoder_moves_only_where_that_helps(sizes, encoder, models, found):
    assert encoder_bytes_by_gpu([GpuRoom(each, True) for each in sizes], encoder, models, 0, 1) == pytest.approx(found)


@given(st.lists(st.tuples(st.floats(0.1, 10), st.floats(0.01, 5)), min_size=1, max_size=6))
def test_capped_shares_average_one_and_keep_their_limits(pairs):
    speeds, limits = zip(*pairs, strict=True)
    found = capped(speeds, limits)
    assert sum(found) == pytest.approx(len(pairs))
    assert sum(limits) < len(pairs) or all(each <= limit + 1e-9 for each, limit in zip(found, limits, strict=True))


def test_stages_of_unlike_blocks_are_cut_by_their_bytes():
    sizes = [4] * 5 + [2] * 10
    assert consecutive(sizes, [1, 1], [99, 99]) == [5, 10]
    assert consecutive(sizes, [1, 1], [99, 9]) == [11, 4]
    assert consecutive(sizes, [1, 1], [20, 19]) == []


@pytest.mark.parametrize(("degrees", "workers"), [({"fsdp_degree": 4}, 4), ({"fsdp_degree": 3, "ring_degree": 2}, 6)])
def test_cpu_workers_are_as_many_as_sharding_needs(degrees, workers):
    assert len(make_plan(ParallelConfig("cpu", **degrees)).devices) == workers


@pytest.mark.parametrize(
    "text", ["24,8", " 24, 8 ", "24;8", "24 8", '"24,8"', "[24.0, 8]", "\uff12\uff14\uff0c8", "24,8,"]
)
def test_a_limit_for_each_device_goes_by_the_gpus_number(monkeypatch, text):
    monkeypatch.setenv(MEMORY_VARIABLE, text)
    assert [memory_limit(*each) for each in (("cuda:1", 0), ("cuda:0", 1), ("cpu", 1))] == [8 * GB, 24 * GB, 8 * GB]


@pytest.mark.parametrize(
    ("text", "gpus", "message"),
    [
        ("12GB", 2, "number of gigabytes"),
        ("24,0", 2, "above 0"),
        ("24,8", 3, "no number for GPU 2"),
        ("7,5", 1, "2 numbers for 1 GPU.*7.5"),
    ],
)
def test_a_bad_limit_is_refused_with_the_remedy(monkeypatch, text, gpus, message):
    monkeypatch.setenv(MEMORY_VARIABLE, text)
    with pytest.raises(InputError, match=f"{MEMORY_VARIABLE} is '{text}'.*{message}"):
        make_plan(ParallelConfig(), gpus)


def test_bad_settings_are_refused_with_ones_that_work():
    with pytest.raises(InputError, match=r"fsdp_degree is 4.* are 6 worker.*to 1 or 2 or 3 or 6"):
        make_plan(ParallelConfig(fsdp_degree=4), gpus=6)
    with pytest.raises(InputError, match=r"offload is 'disk'. Choose one of none, model, sequential"):
        ParallelConfig(offload="disk")
