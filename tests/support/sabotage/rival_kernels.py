"""Gives a CPU worker two correct kernels, of which each rank finds a different one faster."""

import gc
import sys
import time


def install(rank):
    def once_the_backend_is_imported(freeze=gc.freeze):
        candidates, choice, kernels = (
            sys.modules[f"parallel_dit.dist_backend.attention.{name}"] for name in ("candidates", "choice", "kernels")
        )
        names = ["torch_flash", "torch_cudnn"]
        for number, name in enumerate(names):

            def kernel(q, k, v, bias=None, delay=0.02 * (number == rank)):
                time.sleep(delay)
                return kernels.torch_cpu(q, k, v, bias)

            candidates.CANDIDATES[name] = candidates.Candidate(lambda lse, kernel=kernel: kernel)
        choice.suitable = lambda *call: names
        freeze()

    gc.freeze = once_the_backend_is_imported
