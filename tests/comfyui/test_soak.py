import pytest
from soak import EVENTS, soak

pytestmark = pytest.mark.comfyui


def test_a_short_soak_with_every_kind_of_disturbance(server):
    events = [*EVENTS, *["cancel", "nothing", "unload"] * 6]
    outcomes, _ = soak(server, len(events), seed=0, events=events)
    assert outcomes.total() == len(events)
    assert outcomes["right"] >= 12
