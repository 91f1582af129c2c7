"""CUDA devices that compute real values on a machine with no GPU. See docs/maintainers/virtual-gpus.md.

Every process imports this before torch, so it imports nothing heavy.
"""

from pathlib import Path

# The folder that PYTHONPATH must have.
STARTUP = Path(__file__).parents[1] / "startup"
# The machine's file. The C++ code reads this one too.
MACHINE_VARIABLE = "VIRTUAL_GPUS"
LIBRARIES_VARIABLE = "VIRTUAL_GPUS_LIBRARIES"
# Turns torch's stream sanitizer on in all but ComfyUI's own process, and names the file for its reports.
RACES_VARIABLE = "VIRTUAL_GPUS_RACES"
# Has the pack, and ComfyUI's view of the GPUs, behave as on Windows.
WINDOWS_VARIABLE = "VIRTUAL_GPUS_AS_ON_WINDOWS"
