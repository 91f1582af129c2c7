import functools
import itertools
import os
import zlib

import pytest
import torch
from hypothesis import settings

from comfyui_parallel_dit.benchmarks.checkout import find_comfyui
from comfyui_parallel_dit.dist_backend.planning.config import CACHE_VARIABLE
from comfyui_parallel_dit.dist_backend.pool import Pool
from support.comfy import Server
from support.editor import CHROMIUM
from support.machine import GPU_TESTS_ON_CPU, WINE_HOME
from support.models import write_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# The models are tiny and there are several processes to a core, so threads would only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Otherwise each of the many servers and workers would compile its sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


# Tables of cases, of which CI has time for one in so many. The first entry that a test's id contains counts.
THINNED = {
    "::test_merge_lora": 1,
    "::test_the_latent_is_the_stock_loaders": 10,
    "comfyui/test_parity.py": 7,
    "tests/test_recorded_parity.py": 5,
    "::test_a_listed_node_does_what_it_does_in_stock": 4,
    **{f"comfyui/test_{name}.py": 4 for name in ("axes", "formats", "loras", "stock_nodes")},
    **{f"comfyui/test_{name}.py": 3 for name in ("refusals", "vae")},
    **{f"tests/test_{name}.py": 4 for name in ("accelerators", "axes", "pipefusion", "sharding")},
    "::test_at_full_size": 3,
    "::test_a_failed_worker_is_named": 3,
    "::test_nothing_outlives_comfyui": 3,
    "::test_every_split_takes_the_shortcuts_that_one_worker_does": 3,
}
# Each of these cases takes as long as ten others.
HEAVY = ("wan_animate_face", "wan21-VAEDecode-shape13")


def thin(items):
    """Mark all but a fixed, scattered share of each such test's cases as slow."""
    for _, cases in itertools.groupby(items, lambda each: each.function):
        cases = [each for each in cases if not each.get_closest_marker("slow")]
        cases.sort(key=lambda each: (any(name in each.name for name in HEAVY), zlib.crc32(each.name.encode())))
        one_in = next((count for name, count in THINNED.items() if cases and name in cases[0].nodeid), 1)
        for each in cases[max(2, len(cases) // one_in) :]:
            each.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items):
    thin(items)
    missing = {
        "comfyui": None if find_comfyui() else "no ComfyUI checkout: set COMFYUI_PATH",
        "browser": None if CHROMIUM else "no Chromium: install it, or set CHROMIUM",
        "gpu": None if torch.cuda.is_available() or GPU_TESTS_ON_CPU else "no CUDA device",
        "wine": None if (WINE_HOME / "installed").exists() else "no Wine: run scripts/windows-python --install",
        "slow": None
        if os.environ.get("PARALLEL_DIT_SLOW_TESTS")
        else "left out to keep CI short: set PARALLEL_DIT_SLOW_TESTS=1",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    os.environ[CACHE_VARIABLE] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: write_model(name, folder / f"{name}.safetensors"))


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("comfyui"), "--preview-method", "latent2rgb") as server:
        yield server
