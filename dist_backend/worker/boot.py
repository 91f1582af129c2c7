"""The script that a worker process runs: `python boot.py RANK`.

Not `multiprocessing`, whose spawn would import ComfyUI's main.py again. The pack's folder may have any name
and must stay off `sys.path`, so the package is loaded by its location.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

PACKAGE = "parallel_dit"


def load_package(name: str, folder: Path, hidden: Path) -> None:
    """Import `folder` as `name`, and take the folder `hidden` off the path."""
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != hidden]
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    load_package(PACKAGE, here.parents[1], hidden=here)
    importlib.import_module(f"{PACKAGE}.worker_main").main(int(sys.argv[1]))
