"""Has a tiny call treated as a full-size one: it is worth splitting, and its exchanges overlap its computing."""

from dataclasses import replace

from support.virtual_gpu.activate import AfterImport


def _with_much_more_work(probed_rates):
    def combined(*args, real=probed_rates.combined):
        rates = real(*args)
        slower = replace(rates.alone, product=1e4 * rates.alone.product, attention=1e4 * rates.alone.attention)
        return replace(rates, alone=slower, together=slower, speeds=())

    probed_rates.combined = combined


def install():
    AfterImport("*.dist_backend.planning.probed_rates", _with_much_more_work)
    AfterImport("*.dist_backend.utils.shares", lambda module: vars(module).update(_KERNEL_ROWS=(1, 1), _SMALL_BYTES=0))
    AfterImport("*.dist_backend.sharded_tensor.swap", lambda module: vars(module).update(_FEWEST_TO_CUT=8))
