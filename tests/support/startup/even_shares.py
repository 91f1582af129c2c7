"""Keeps the shares even on virtual GPUs, whose times are noise. `TestSetSpeeds` gives a test uneven ones.

Other shares change the last bit of a sum, which tips a rounding in a format that rounds its inputs.
"""

import math

from support.virtual_gpu.activate import AfterImport


def install():
    AfterImport("*.dist_backend.pool.balance", lambda module: module._SHORTEST_SECONDS.update({True: math.inf}))
