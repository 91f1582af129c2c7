"""What this machine has for the tests, besides ComfyUI and Chromium."""

import os
from pathlib import Path

WINE_HOME = Path(os.environ.get("PARALLEL_DIT_WINE") or Path.home() / ".cache" / "parallel-dit-wine")
