import pytest
from soak import EVENTS, soak

from support.workflow import skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]


@pytest.mark.rotating("whole programs")
def test_a_short_soak_with_every_kind_of_disturbance(server):
    skip_unless_host_has("ltx23")
    events = [*EVENTS, *["cancel", "nothing", "unload"] * 6]
    outcomes, _ = soak(server, len(events), seed=0, events=events)
    assert outcomes.total() == len(events)
    assert outcomes["right"] >= 12
