"""What this machine has for the tests, besides ComfyUI and Chromium."""

import os
from pathlib import Path

# The GPU tests then run on CPU workers, which shows only that the tests themselves work.
GPU_TESTS_ON_CPU = bool(os.environ.get("PARALLEL_DIT_GPU_TESTS_ON_CPU"))
WINE_HOME = Path(os.environ.get("PARALLEL_DIT_WINE") or Path.home() / ".cache" / "parallel-dit-wine")
