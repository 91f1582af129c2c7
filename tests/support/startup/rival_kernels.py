"""Gives a CPU worker more kernels: two correct ones, of which each rank finds another faster, or a lossy one."""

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

            def kernel(q, k, v, delay=0.02 * (number == rank)):
                time.sleep(delay)
                return kernels.torch_cpu(q, k, v)

            candidates.CANDIDATES[name] = candidates.Candidate(lambda lse, kernel=kernel: kernel)
        choice.suitable = lambda *call: names
        freeze()

    gc.freeze = once_the_backend_is_imported


def install_sage():
    """A stand-in for Sage, whose error is smooth, so that the order of a sum cannot tip a rounding."""

    def once_the_backend_is_imported(freeze=gc.freeze):
        candidates, choice, kernels = (
            sys.modules[f"parallel_dit.dist_backend.attention.{name}"] for name in ("candidates", "choice", "kernels")
        )

        def load(needs_lse):
            return lambda q, k, v: kernels.torch_cpu(q * 1.01, k, v, needs_lse)

        candidates.CANDIDATES["sage"] = candidates.Candidate(load, lossy=candidates.CANDIDATES["sage"].lossy)
        choice.suitable = lambda device, dtype: ["torch_cpu", "sage"]
        freeze()

    gc.freeze = once_the_backend_is_imported
