"""Python runs this as it starts, in each process that the tests give this folder in PYTHONPATH."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.virtual_gpu.activate import activate

del sys.path[0]
if "VIRTUAL_GPUS" in os.environ:
    activate()

    import even_shares
    import narrow_vaes

    even_shares.install()
    narrow_vaes.install()

if "TEST_FAULT" in os.environ and len(sys.orig_argv) > 2 and sys.orig_argv[-2].endswith("boot.py"):
    import sabotage

    sabotage.install(int(sys.orig_argv[-1]))

if "TEST_AS_IF_FULL_SIZE" in os.environ:
    import full_size

    full_size.install()

if "TEST_KITCHEN" in os.environ:
    import kitchen_kernels

    kitchen_kernels.install()
