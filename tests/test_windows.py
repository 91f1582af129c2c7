"""Windows' Python and torch, under Wine. docs/maintainers/coverage.md says what cannot run there."""

import re
import subprocess

import numpy as np
import psutil
import pytest
from PIL import Image

from comfyui_parallel_dit.dist_backend.demo.sample import WEIGHTS, sample
from comfyui_parallel_dit.dist_backend.pipelines.folder_model import FolderModel
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from support.comfy import REPOSITORY, wait_until
from support.faults import is_running, wait_for_exit

pytestmark = [pytest.mark.wine, pytest.mark.slow]

PYTHON = REPOSITORY / "scripts" / "windows-python"
# Wine's Python cannot write to a file that it inherits.
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
START_A_WORKER = """
import os, pathlib, runpy, sys, time
root = pathlib.Path(sys.argv[1]).resolve()
runpy.run_path(str(root / "dist_backend/worker/boot.py"))["load_package"]("pack", root, root)
from pack.dist_backend.pool.process import WorkerProcess
worker = WorkerProcess(int(sys.argv[2]), {**os.environ, "PYTHONPATH": os.getcwd()}, None, print, print)
time.sleep(600)
"""


@pytest.mark.rotating("commands")
@pytest.mark.timeout(1800)
def test_the_demo_on_two_windows_workers_draws_the_picture_of_one_and_of_linux(tmp_path, pool):
    result = subprocess.run([PYTHON, REPOSITORY, "demo", "--steps", "3", "--verbose"], cwd=tmp_path, text=True, **PIPES)
    assert result.returncode == 0, result.stdout
    assert "joined by shared_memory" in result.stdout
    assert float(re.search(r"Largest difference.*: (\S+)", result.stdout)[1]) < 1e-4
    one, two = (np.array(Image.open(path), int)[::4, ::4] for path in sorted(tmp_path.glob("*/*.png")))
    on_linux = (
        (sample(FolderModel(pool, WEIGHTS), Plan(("cpu",)), 0, 3) * 255).permute(2, 0, 3, 1).flatten(1, 2).numpy()
    )
    assert np.abs(one - two).max() <= 1 and np.abs(two - on_linux).max() <= 1


def test_a_frozen_windows_worker_ends_when_its_parent_is_killed(tmp_path):
    """It never reads its pipe, so only the job object can end it."""
    (tmp_path / "sitecustomize.py").write_text("import time; open('frozen', 'w').close(); time.sleep(600)")

    def workers():
        # Wine's processes are not their parents' children.
        lines = {each.pid: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])}
        return [pid for pid, line in lines.items() if line.strip().endswith(f"boot.py {parent_id}")]

    parent_id = psutil.Process().pid
    with subprocess.Popen([PYTHON, "-c", START_A_WORKER, REPOSITORY, str(parent_id)], cwd=tmp_path, **PIPES) as parent:
        try:
            wait_until((tmp_path / "frozen").exists, 300)
            (pid,) = workers()
            assert is_running(pid)
        finally:
            parent.kill()
    wait_for_exit([pid], 20)


def test_a_variable_is_known_as_it_was_before_comfyui_set_it():
    script = (
        "import os, runpy, sys; at_start = runpy.run_path(sys.argv[1])['variable_at_start']; "
        "os.environ.update(GIVEN='later', ADDED='later'); print(at_start('GIVEN'), at_start('ADDED'))"
    )
    command = ["env", "GIVEN=first", PYTHON, "-c", script, REPOSITORY / "dist_backend" / "utils" / "system.py"]
    assert subprocess.run(command, text=True, **PIPES).stdout.split()[-2:] == ["first", "None"]
