import collections
import functools
import itertools
import math
import os

import pytest
import torch
from hypothesis import settings

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui
from comfyui_parallel_dit.dist_backend.planning.config import CACHE_VARIABLE
from comfyui_parallel_dit.dist_backend.pool import Pool, balance
from support.comfy import FP32, Server
from support.editor import CHROMIUM
from support.faults import Faults
from support.machine import WINE_HOME
from support.models import write_model
from support.sampling import CASES_A_RUN, commit_seed, covering, rotating
from support.tiny import Tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# The models are tiny and there are several processes to a core, so threads would only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Otherwise each of the many servers and workers would compile its sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SEED = commit_seed()
NO_COMFYUI = "no ComfyUI checkout: set COMFYUI_PATH"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of the sampled and rotating tests")


def cases_left_out(items):
    groups, left_out = collections.defaultdict(list), set()
    for item in items:
        if marker := item.get_closest_marker("rotating"):
            groups[marker.args[0]].append(item)
        elif item.get_closest_marker("sampled"):
            groups[item.nodeid.partition("[")[0]].append(item)
    for name, cases in groups.items():
        if cases[0].get_closest_marker("rotating"):
            chosen = rotating(cases, CASES_A_RUN[name], f"{SEED} {name}")
        else:
            chosen = covering([each.callspec.params for each in cases], f"{SEED} {name}")
        left_out |= {each for at, each in enumerate(cases) if at not in chosen}
    return left_out


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    left_out = set() if config.getoption("exhaustive") else cases_left_out(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]
    missing = {
        "comfyui": None if find_comfyui() or os.environ.get("COMFYUI_PATH") else NO_COMFYUI,
        "browser": None if CHROMIUM else "no Chromium: install it, or set CHROMIUM",
        "wine": None if (WINE_HOME / "installed").exists() else "no Wine: run scripts/windows-python --install",
    }
    for item, (marker, reason) in itertools.product(items, missing.items()):
        if reason and item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_runtest_setup(item):
    if item.get_closest_marker("comfyui") and not find_comfyui():
        pytest.fail(f"COMFYUI_PATH is {os.environ['COMFYUI_PATH']}, which is not a ComfyUI checkout.", pytrace=False)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Cases were sampled with PARALLEL_DIT_TEST_SEED={SEED}")
    if count := sum(NO_COMFYUI in str(each.longrepr) for each in terminalreporter.stats.get("skipped", ())):
        terminalreporter.write_line(f"{count} test(s) were skipped because there is {NO_COMFYUI}", yellow=True)


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    os.environ[CACHE_VARIABLE] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def even_shares(monkeypatch):
    """Workers' times are noise beside other tests, so no call of this process's pools is long enough to count."""
    monkeypatch.setattr(balance, "_SHORTEST_SECONDS", {True: math.inf, False: math.inf})


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: write_model(name, folder / f"{name}.safetensors"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda name: Tiny(name, folder / name))


@pytest.fixture
def wan(tiny):
    return tiny("wan")


@pytest.fixture
def flux(tiny):
    return tiny("flux")


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    flags, variables = (*FP32, "--preview-method", "latent2rgb"), {"TEST_AS_IF_FULL_SIZE": "1"}
    with Server(tmp_path_factory.mktemp("comfyui"), *flags, gpus=4, environment=variables) as server:
        yield server


@pytest.fixture(scope="session")
def static_server(tmp_path_factory):
    """Under dynamic VRAM, stock itself crashes on a node that writes to a file's weights or copies them."""
    with Server(tmp_path_factory.mktemp("static"), *FP32, "--disable-dynamic-vram") as server:
        yield server


@pytest.fixture(scope="module")
def cpu_server(tmp_path_factory):
    """For what cannot run on virtual GPUs, such as compiled code, and for ComfyUI's --cpu itself."""
    with Server(tmp_path_factory.mktemp("cpu"), gpus=0) as server:
        yield server


@pytest.fixture(autouse=True)
def restart_crashed_servers(request):
    """So that one crash fails one test."""
    servers = [request.getfixturevalue(name) for name in ("server", "static_server") if name in request.fixturenames]
    yield
    for each in servers:
        if each.process.poll() is not None:
            each.start()


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))
