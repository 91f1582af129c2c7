import pytest

from support.cases import CONFORMANCE

# Where a test has one of these parameters, `parallel-dit report` has time for these values. Two workers serve all.
ESSENTIAL = {
    "split": {"ulysses2", "ring2"},
    "axis": {"tensor", "pipefusion"},
    "case": {"wan_t2v", *CONFORMANCE.values()},
    "backend": {"cudagraphs"},
}


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    given = getattr(item, "callspec", None)
    if not given or all(value in ESSENTIAL[name] for name, value in given.params.items() if name in ESSENTIAL):
        item.add_marker(pytest.mark.essential)
