"""Combining the workers' probes."""

from dataclasses import astuple, replace

import pytest

from comfyui_parallel_dit.dist_backend.planning.cost import ComputeRates, Rates
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.planning.probed_rates import combined

CPUS, GPUS = Plan(("cpu",) * 2, 2), Plan(("cuda:0", "cuda:1"), 2)


@pytest.mark.parametrize(
    ("plan", "cores", "probed", "alone", "together", "speeds"),
    [
        pytest.param(CPUS, 2, (12, 14), 12, 12, [], id="a core's drift is averaged"),
        pytest.param(CPUS, 2, (10, 20), 10, 20, [2, 1], id="a core at half speed is believed"),
        pytest.param(CPUS, 2, (18, 18), 10, 18, [1, 1], id="so are cores that slow each other"),
        pytest.param(CPUS, 1, (12, 14), 10, 20, [], id="workers that outnumber the cores take turns"),
        pytest.param(CPUS, 1, (12, 30), 10, 30, [], id="and may be slower still"),
        pytest.param(GPUS, 1, (10, 12), 10, 12, [1.2, 1], id="GPUs are taken as measured"),
    ],
)
def test_the_probes_give_one_set_of_rates(plan, cores, probed, alone, together, speeds):
    ranks = [Rates(ComputeRates(*[10] * 4), ComputeRates(*[each] * 4), 9 - at, 0) for at, each in enumerate(probed)]
    rates = combined(ranks, plan, cores)
    assert (astuple(rates.alone), astuple(rates.together)) == ((alone,) * 4, (together,) * 4)
    assert (list(rates.speeds), rates.link) == (speeds, 8)


def test_taking_turns_bounds_each_rate_separately():
    probed = Rates(ComputeRates(1, 1, 1, 1), ComputeRates(1, 3, 1, 1), 1, 1)
    assert combined([probed] * 4, Plan(("cpu",) * 4, 4), 2) == replace(probed, together=ComputeRates(2, 3, 2, 2))
